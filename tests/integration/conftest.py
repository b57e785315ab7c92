import os

import pytest

from tests.support.backends import require


@pytest.fixture(scope="session", autouse=True)
def _private_inductor_cache(tmp_path_factory):
    """A graph cached by an earlier run would skip the compilation that is under test."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    """Each place for tensors in turn, with gradients off. CPU tensors go through WGSL."""
    import torch  # noqa: PLC0415

    require("wgsl" if request.param == "cpu" else "cuda")
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param
    torch.compiler.reset()
