"""Questions that one run cannot answer, one file each. They all run the job through a Laboratory."""
