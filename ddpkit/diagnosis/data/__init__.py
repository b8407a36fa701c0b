"""Is the data shared out properly?"""
