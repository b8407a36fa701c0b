"""Do two runs agree, and if not, why not?"""
