"""Questions that one run cannot answer, one file each.

An experiment is a function `ask(laboratory)` that makes whatever runs it needs and returns an outcome, as a
detector does. investigation.py lists them.
"""
