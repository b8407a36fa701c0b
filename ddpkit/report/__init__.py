"""The reproducibility report: a check at each world size, as one web page."""
