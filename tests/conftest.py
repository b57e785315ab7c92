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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling for a CPU driver is slow, so `make test` shares the conformance cases out.

    Each case runs there on one WGSL family, in turns, and on the others in `make test-wide`.
    """
    families = [backend for backend in BACKENDS if backend.target == "wgsl"]
    turns = {}
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if parameters and (backend := parameters.get("backend")) in families:
            case = item.nodeid.replace(f"wgsl-{backend.family}", "")
            if backend is not families[turns.setdefault(case, len(turns)) % len(families)]:
                item.add_marker(pytest.mark.wide)
