"""The page that checks and tunes kernels in a browser."""
