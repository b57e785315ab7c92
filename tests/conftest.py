import os

import pytest

from tests.backends import BACKENDS, require


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("ATTNGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=BACKENDS, ids=lambda backend: f"{backend.target}-{backend.family}")
def backend(request):
    """Each kernel family in turn. Those of CUDA are skipped where there is no GPU."""
    require(request.param.target, request.param.needs)
    return request.param


@pytest.fixture(params=["wgsl", "cuda"])
def target(request):
    require(request.param)
    return request.param
