"""What `ddpkit.launch`, `check`, `compare` and the other public names are, and what they return."""
