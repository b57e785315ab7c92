"""Devices that run any Program, and know nothing of attention. GPU libraries load on first use."""

from functools import cache
from typing import Any

from attngen.base import checks
from attngen.base.errors import DeviceError
from attngen.program.arch import TARGETS
from attngen.runtime import forking
from attngen.runtime.device import Device


def open_device(target: str, which: Any = None) -> Device:
    """The device of `target`. `which` is the `device` of a view that lives on it."""
    if checks.one_of("target", target, TARGETS) == "cuda":
        from attngen.runtime.cuda.device import open_cuda  # noqa: PLC0415

        return open_cuda(which)
    from attngen.runtime.webgpu.adapters import open_webgpu  # noqa: PLC0415

    return which or open_webgpu()


def open_matrix_device() -> Device:
    """The WGSL device that can launch subgroup matrices, if the GPU has them."""
    from attngen.runtime.webgpu.adapters import open_dawn  # noqa: PLC0415

    return open_dawn()


@cache
def default_target() -> str:
    """CUDA if it works, else WGSL."""
    forking.refuse_if_forked("cuda")
    try:
        open_device("cuda")
    except DeviceError:
        return "wgsl"
    return "cuda"
