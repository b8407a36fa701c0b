"""Do the ranks take turns with files?"""
