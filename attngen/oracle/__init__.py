"""The right answer, its tolerance, and inputs to try."""
