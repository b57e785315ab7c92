"""CUDA devices. NVRTC must import without CuPy, so this imports nothing."""
