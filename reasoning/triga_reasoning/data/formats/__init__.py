"""Reading and writing the rows of one file."""
