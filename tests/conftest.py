import os

import pytest

from tests.support.backends import require


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("ATTNGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["wgsl", "cuda"])
def target(request):
    require(request.param)
    return request.param
