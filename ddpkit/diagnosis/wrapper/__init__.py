"""Is the DDP wrapper used as it expects?"""
