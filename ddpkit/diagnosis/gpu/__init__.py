"""What will a GPU do that this run did not show?"""
