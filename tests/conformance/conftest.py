import sys

import pytest


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """The test processes share one GPU, and CuPy's pool would keep each one's peak to itself."""
    yield
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
