"""One description for every kind of array that a call may bring."""

import itertools
import math
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngen.base import checks, dlpack, dtypes
from attngen.base.errors import DeviceError, InputError, NeedsTorch, UnsupportedError

Array = NDArray[Any]
TARGET_OF_HOME = {"torch": "cuda", "cupy": "cuda", "wgsl": "wgsl"}


@dataclass(frozen=True, slots=True, eq=False)
class Known:
    values: Array
    stamp: int = field(default_factory=itertools.count(1).__next__)
    """New values get a new one, which tells a repeated call to check them."""


@dataclass(slots=True)
class View:
    data: Any
    """A numpy or CuPy array, a CUDA tensor, or a WebGPU buffer."""
    home: str
    """"host", "torch", "cupy" or "wgsl"."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. Empty for host arrays, which are packed on their way to the device."""
    address: int = 0
    device: Any = None
    """The CUDA ordinal, or the WebGPU device."""
    owner: Any = None
    """The device of a DeviceArray. Those belong to no library, and so to no one's stream."""
    known: "Known | None" = None
    """The values as the user gave them, where they were seen on their way to `data`."""

    @property
    def values(self) -> Array | None:
        """The user's own values. None if only a device has them."""
        return self.known.values if self.known else self.data if self.home == "host" else None

    @property
    def handle(self) -> Any:
        """What a launch is given: an address on CUDA, and a buffer on WebGPU."""
        return self.data if self.home == "wgsl" else self.address

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)


class DeviceArray:
    """An array that stays on a device between calls. `to_device` makes one."""

    def __init__(self, view: View, device: Any, dtype: str | None = None) -> None:
        self._view, self._device, self._dtype = view, device, dtype or view.dtype
        view.owner = device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_dtype(self._dtype)

    @property
    def target(self) -> str:
        return TARGET_OF_HOME[self._view.home]

    def numpy(self) -> Array:
        """Wait for the calls that write this array, and copy it to the host."""
        return np.asarray(self._device.download(self._view), self.dtype)

    def assign(self, values: Any) -> None:
        """Overwrite the array in place, after the calls made so far. `values` must broadcast to it.

        Bind groups and CUDA graphs that refer to the array stay valid.
        """
        view, host = self._view, to_host(view_of("values", values))
        kind, found = dtypes.table_dtype(view.dtype), dtypes.table_dtype(host.dtype.name)
        if found != kind and (found, kind) != ("int32", "float32"):
            raise InputError(
                f"values must be of the array's kind, {self._dtype}; found {host.dtype}."
            )
        if kind == "int32" and (narrowed("values", host).astype(self.dtype) != host).any():
            raise InputError(f"values from {host.min()} to {host.max()} do not fit {self._dtype}.")
        try:
            host = np.broadcast_to(host, view.shape)
        except ValueError as error:
            raise InputError(
                f"values must broadcast to {view.shape}; found {host.shape}."
            ) from error
        stored = np.asarray(host, dtypes.numpy_dtype(view.dtype), order="C")
        self._device.write(view, stored)
        view.known = known_of(host, stored)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<attngen.DeviceArray {self._dtype}{list(self.shape)} on {self.target}>"


def view_of(name: str, array: Any) -> View:
    if isinstance(array, DeviceArray):
        return array._view
    if is_torch(array):
        return _torch_view(name, array)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return cupy_view(array)
    if isinstance(array, np.ma.MaskedArray):
        raise InputError(f"{name} is a masked array, whose mask would be lost. Fill it first.")
    if isinstance(array, np.ndarray | np.generic | list | tuple | range | bool | int | float):
        try:
            return host_view(np.asarray(array))
        except (ValueError, TypeError) as error:
            raise InputError(f"{name} is not a regular array: {error}") from error
    if dlpack.is_foreign(array):
        return view_of(name, dlpack.imported(name, array))
    raise InputError(
        f"{name} must be a numpy, CuPy or torch array, offer DLPack, or come from "
        f"attngen.to_device; found {checks.shown(array)}."
    )


def host_view(array: Array) -> View:
    return View(array, "host", array.dtype.name, array.shape, ())


def cupy_view(array: Any) -> View:
    size = array.itemsize
    strides = tuple([stride // size for stride in array.strides])
    return View(
        array, "cupy", array.dtype.name, array.shape, strides, array.data.ptr, array.device.id
    )


def cuda_tensor_view(tensor: Any) -> View:
    dtype, shape = str(tensor.dtype)[len("torch.") :], tuple(tensor.shape)
    return View(
        tensor, "torch", dtype, shape, tensor.stride(), tensor.data_ptr(), tensor.get_device()
    )


def is_torch(array: object) -> bool:
    # A tensor can exist only if torch has been imported, so this never imports it.
    return (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor)


def note_write(array: object) -> None:
    """Makes autograd refuse a tensor that it saved before attngen wrote to it."""
    if is_torch(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def tangents_may_exist() -> bool:
    """Whether torch is differentiating in forward mode, which torch.no_grad does not stop."""
    forward = sys.modules.get("torch.autograd.forward_ad")
    return forward is not None and forward._current_level >= 0


def needs_gradients(name: str, tensor: Any) -> bool:
    """Refuses the derivatives that attngen cannot give."""
    # Dynamo traces this, and fails on sys.modules if anything is imported while it copies that.
    import torch  # noqa: PLC0415

    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(f"{name} has a tangent, and attngen has no forward mode.")
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"{name} requires gradients, and attngen has no backward pass inside torch.vmap or "
            "torch.func. Use .backward() or torch.autograd.grad, on a call outside them."
        )
    return True


def _torch_view(name: str, tensor: Any) -> View:
    torch = sys.modules["torch"]
    if needs_gradients(name, tensor):
        raise NeedsTorch(f"{name} requires gradients, and this has no backward pass. Detach it.")
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"{name} cannot be read inside torch.vmap or torch.func. The functions of "
            "attngen.torch work there."
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise InputError(f"{name} must be a plain dense tensor; found {tensor.layout}.")
    if tensor.is_cuda:
        return cuda_tensor_view(tensor)
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"{name} is on {tensor.device}. Move it to the CPU or to CUDA.")
    if bits := {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8}.get(tensor.dtype):
        codes = tensor.detach().view(bits).numpy()
        return host_view(codes.view(dtypes.numpy_dtype(dtypes.name_of(tensor.dtype))))
    try:
        return host_view(tensor.detach().numpy())
    except TypeError as error:
        raise InputError(f"{name} has the unsupported type {tensor.dtype}.") from error


def as_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_host(view: View) -> Array:
    """The values of `view`, read back from its device if need be."""
    if view.home == "host" or view.owner:
        return np.asarray(view.owner.download(view) if view.owner else view.data)
    # Launches do not wait, so this is where the loss of a device comes to light.
    try:
        host = view.data.detach().cpu() if view.home == "torch" else view.data.get()
    except (RuntimeError, MemoryError) as error:
        raise DeviceError(f"CUDA device {view.device} failed: {error}") from error
    return np.asarray(view_of("array", host).data)


def own_values(view: View) -> Array:
    """Like `to_host`, but as the user gave them, before any rounding."""
    return view.known.values if view.known else to_host(view)


def without_repeats(view: View) -> View:
    """`view` with each broadcast axis cut to size 1, so that no copy of it is ever expanded."""
    strides = view.data.strides if view.home == "host" else view.strides
    if view.home == "wgsl" or 0 not in strides:
        return view
    return view_of("array", view.data[tuple(slice(None if s else 1) for s in strides)])


def narrowed(name: str, array: Array) -> Array:
    """A host array of indices or table values, in the 32-bit type that kernels read."""
    dtype = dtypes.table_dtype(array.dtype.name)
    if dtype == "int32" and array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise InputError(
            f"{name} holds integers from {array.min()} to {array.max()}: over 32 bits."
        )
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def known_of(given: Array, stored: Array) -> Known | None:
    """What to remember of an array on its way to a device, for the checks of later calls."""
    if stored.dtype.name in ("bool", "int32"):
        return Known(np.array(stored))
    is_rounded = stored.dtype == np.float32 and given.dtype != stored.dtype
    return Known(np.array(given)) if is_rounded and (given != stored).any() else None


def integer_limits(view: View) -> tuple[int, int] | None:
    """None for other types, and where they could only be learnt by reading a device."""
    values = view.values
    if values is not None and values.size and values.dtype.kind in "iu":
        return int(values.min()), int(values.max())
    return None


@lru_cache(maxsize=1024)
def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def overlap(a: View, b: View) -> bool:
    """Whether two arrays on one device may share memory."""
    if a.home == "wgsl":
        return a.data is b.data
    (a_low, a_high), (b_low, b_high) = _extent(a), _extent(b)
    return a_low < b_high and b_low < a_high


def _extent(view: View) -> tuple[int, int]:
    """The addresses that an array spans."""
    steps = [stride * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    size = dtypes.itemsize(view.dtype)
    return view.address + low * size, view.address + (high + 1) * size
