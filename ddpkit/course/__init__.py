"""What only the lessons need: the data set, questions and exercise checks."""
