"""The public functions, one file an operation."""
