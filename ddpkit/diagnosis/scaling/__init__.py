"""Do several ranks average the gradient that one rank computes? experiments/scale.py makes the runs."""
