"""Do the ranks keep pace with each other?"""
