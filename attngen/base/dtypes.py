"""Element types, by name."""

from functools import cache
from typing import Any

import numpy as np

from attngen.base import checks

KERNEL_DTYPES = ("float32", "float16", "bfloat16")
FLOAT8 = "float8_e4m3fn"
# numpy lacks these.
_EXTRA_SIZES = {"bfloat16": 2, FLOAT8: 1}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _EXTRA_SIZES:
        return np.dtype(name)
    # Importing it takes longer than all of `attngen emit`.
    import ml_dtypes  # noqa: PLC0415

    extra: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return extra


@cache
def itemsize(name: str) -> int:
    return _EXTRA_SIZES.get(name) or numpy_dtype(name).itemsize


def name_of(dtype: object) -> str:
    """The name of a numpy, CuPy or torch dtype, or of a scalar type such as `np.float16`."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def kernel_dtype(dtype: object) -> str:
    return checks.one_of("dtype", name_of(dtype), KERNEL_DTYPES)


def table_dtype(name: str) -> str | None:
    """The type in which kernels read side arrays of this kind, or None if they cannot."""
    if name == "bool":
        return "bool"
    if name.startswith(("int", "uint")):
        return "int32"
    if name.startswith(("float", "bfloat")):
        return "float32"
    return None
