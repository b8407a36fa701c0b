"""Plain data: what ranks wrote down, what was concluded from it, and how both are saved."""
