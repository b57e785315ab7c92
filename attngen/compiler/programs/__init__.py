"""The program of each operation."""
