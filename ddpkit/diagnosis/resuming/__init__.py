"""Is a run that was stopped after a checkpoint, and started again, the same run?"""
