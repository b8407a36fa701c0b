"""What only makes sense in a notebook: the A/B panel, and parameters from papermill."""
