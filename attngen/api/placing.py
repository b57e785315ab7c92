"""Arrays on their way to a device, and results of the kind of an argument."""

import sys
from typing import Any

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import (
    DeviceArray,
    as_torch,
    is_torch,
    known_of,
    narrowed,
    to_host,
    view_of,
)
from attngen.base.errors import InputError
from attngen.runtime.device import Device


def resident(array: Any, device: Device) -> DeviceArray:
    host = to_host(view_of("array", array))
    dtype, kind = host.dtype.name, dtypes.table_dtype(host.dtype.name)
    if kind is None:
        raise InputError(f"array must hold booleans, integers or floats; found {dtype}.")
    may_be_cache = dtype in (dtypes.FLOAT8, "int8", "uint8") and host.ndim >= 3
    stored = host if dtype in dtypes.KERNEL_DTYPES or may_be_cache else narrowed("array", host)
    stored = np.asarray(stored, dtypes.numpy_dtype(stored.dtype.name), order="C")
    view = device.memory("ours").empty(stored.shape, stored.dtype.name)
    device.write(view, stored)
    view.known = known_of(host, stored)
    return DeviceArray(view, device, dtype if kind == "int32" else None)


def like_argument(gradient: Any, argument: Any) -> Any:
    """Kernels sum a table's gradient in float32, and results are of the kind of q."""
    if type(gradient) is type(argument) and gradient.dtype == argument.dtype:
        return gradient.to(argument.device) if is_torch(argument) else gradient
    if is_torch(gradient) and is_torch(argument):
        return gradient.to(argument)
    view = view_of("argument", argument)
    if view.home == "cupy" and type(gradient) is type(argument) is type(view.data):
        return gradient.astype(argument.dtype)
    host = to_host(view_of("gradient", gradient)).astype(dtypes.numpy_dtype(view.dtype))
    if isinstance(argument, DeviceArray):
        return resident(host, view.owner)
    if is_torch(argument):
        return as_torch(host).to(argument.device)
    return sys.modules["cupy"].asarray(host) if view.home == "cupy" else host
