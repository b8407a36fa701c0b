"""Does every rank get to the end, and do their calls pair up?"""
