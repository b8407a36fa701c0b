"""Records in, outcomes out. No torch, no processes, no widgets.

There is a folder for each question, and in it a file for each kind of finding. single_run.py asks them all,
and checklist.py turns their answers into a verdict.
"""
