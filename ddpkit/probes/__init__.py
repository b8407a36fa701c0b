"""Code that runs inside a rank and writes down what it does, one file a subject."""
