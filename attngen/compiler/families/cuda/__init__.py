"""The CUDA families."""
