"""Reading and checking arguments, one file an operation."""
