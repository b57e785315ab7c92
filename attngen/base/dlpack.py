"""Arrays of other libraries, such as JAX, seen through DLPack as numpy's or CuPy's."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from attngen.base.errors import DeviceError, Error, InputError, UnsupportedError

# DLPack's codes for devices, and for the stream that CUDA calls 0.
_HOST, _CUDA, _LEGACY_STREAM = (1, 3), (2, 13), 1


def is_foreign(array: object) -> bool:
    if not hasattr(type(array), "__dlpack__") or isinstance(array, np.ndarray):
        return False
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    return not (
        (torch and isinstance(array, torch.Tensor)) or (cupy and isinstance(array, cupy.ndarray))
    )


def imported(name: str, array: Any) -> Any:
    """The same memory. On CUDA, CuPy's current stream waits for whatever writes it."""
    try:
        kind, ordinal = array.__dlpack_device__()
        if kind in _HOST:
            return _on_host(array)
        if kind in _CUDA:
            return _on_cuda(name, array, ordinal)
    except Error:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot be read through DLPack. It must hold values, on one device, so call "
            f"attngen outside of jax.jit, jax.grad and the like. {type(error).__name__}: {error}"
        ) from error
    raise UnsupportedError(f"{name} is on DLPack's device {kind!r}. Move it to the CPU or to CUDA.")


def _on_host(array: Any) -> Any:
    # numpy's side of DLPack has no bfloat16, and no 8-bit floats.
    is_extra = str(getattr(array, "dtype", "")) in ("bfloat16", "float8_e4m3fn")
    return np.asarray(array) if is_extra else np.from_dlpack(array)


def _on_cuda(name: str, array: Any, ordinal: int) -> Any:
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            f"{name} is on a CUDA device, which needs attngen's extra cuda12 or cuda13: {error}."
        ) from error
    stream = cupy.cuda.get_current_stream(ordinal).ptr
    torch = sys.modules.get("torch")
    if (stream and cupy.cuda.runtime.streamIsCapturing(stream)) or (
        torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    ):
        raise UnsupportedError(
            f"A CUDA graph cannot follow the library that {name} belongs to. Make a CuPy or torch "
            "array of it with from_dlpack before the capture begins, and keep that."
        )
    # Given the array itself, CuPy would set the device, and that replaces a green context.
    return cupy.from_dlpack(array.__dlpack__(stream=stream or _LEGACY_STREAM))


def in_kind_of(model: Any, array: Any) -> Any:
    """A numpy or CuPy `array` as one of the library of `model`, if that follows the array API."""
    if not hasattr(model, "__array_namespace__"):
        return array
    library = model.__array_namespace__()
    if isinstance(array, np.ndarray):
        return library.asarray(array, device=model.device)
    # The library may let go of an array that it has yet to read, and CuPy would reuse the memory
    # at once. So it gets a copy of its own, for which CuPy's stream waits.
    own = library.asarray(library.from_dlpack(array), copy=True)
    imported("the result", own)
    return own
