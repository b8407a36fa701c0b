"""Do the weights stay finite?"""
