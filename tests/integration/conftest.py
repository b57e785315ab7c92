import pytest

from tests.backends import require


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    """Each place for tensors in turn, with gradients off. CPU tensors go through WGSL."""
    import torch  # noqa: PLC0415

    require("wgsl" if request.param == "cpu" else "cuda")
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param
    torch.compiler.reset()
