"""Do the replicas hold the same weights?"""
