"""Read how a call's keys and values are stored, and their scales."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from attngen.base import checks, dtypes
from attngen.base.arrays import View, host_view, without_repeats
from attngen.base.errors import InputError
from attngen.calls.array_checks import check_shape, narrowed_view, side_array, writable
from attngen.calls.call import Call
from attngen.spec.caches import CACHE_TYPES, CacheType
from attngen.spec.operands import SCALES

# Only a reference takes it.
_DOUBLE = CacheType("float64")


def read_cache_type(arrays: dict[str, View], names: list[str], named: object) -> CacheType:
    """That of the arrays with these `names`. Bytes that stand for e4m3 get that type."""
    found = " and ".join(dict.fromkeys(arrays[name].dtype for name in names))
    both = " and ".join(names)
    if " " in found:
        raise InputError(f"{both} must share one dtype; found {found}.")
    if named is None:
        if found == "uint8":
            raise InputError(
                f'{both}: uint8 says nothing of the format. Pass kv_dtype="q8_0", "q4_0" or '
                f'"{dtypes.FLOAT8}".'
            )
        if found == _DOUBLE.name:
            return _DOUBLE
        return CACHE_TYPES[checks.one_of(f"The dtype of {both}", found, CACHE_TYPES)]
    kind = CACHE_TYPES[checks.one_of("kv_dtype", dtypes.name_of(named), CACHE_TYPES)]
    if (kind.name, found) == (dtypes.FLOAT8, "uint8"):
        arrays |= {name: _as_float8(arrays[name]) for name in names}
    elif found != kind.array_dtype:
        raise InputError(
            f"For the kv_dtype {kind.name}, {both} must have the dtype {kind.array_dtype}; "
            f"found {found}."
        )
    return kind


def _as_float8(view: View) -> View:
    if view.home == "host":
        return host_view(view.data.view(dtypes.numpy_dtype(dtypes.FLOAT8)))
    return replace(view, dtype=dtypes.FLOAT8)


def row_elements(kind: CacheType, name: str, view: View) -> int:
    width = view.shape[-1]
    if not kind.block_bytes:
        return width
    if width % kind.block_bytes:
        raise InputError(
            f"The last axis of {name} counts bytes, and {kind.name} takes {kind.block_bytes} for "
            f"every {kind.block} elements; found {width}."
        )
    return width // kind.block_bytes * kind.block


def read_scales(call: Call, keys: View, given: Mapping[str, Any], *, written: bool = False) -> None:
    """Adds those that are given to the call."""
    whole = (*keys.shape[:-1], 1)
    for name in SCALES:
        if (scale := given.get(name)) is None:
            continue
        if written:
            call.arrays[name] = _written_scales(name, scale, whole)
        elif isinstance(scale, numbers.Number):
            call.uniform_scales[name] = checks.finite(name, scale)
        else:
            view = side_array(name, scale, "float32")
            sizes = zip(view.shape[::-1], whole[::-1], strict=False)
            if len(view.shape) > len(whole) or any(size not in (1, full) for size, full in sizes):
                raise InputError(
                    f"{name} must be a number, or broadcast to the cache's shape with 1 as its "
                    f"last axis, {whole}; found {view.shape}."
                )
            call.arrays[name] = narrowed_view(name, without_repeats(view))


def _written_scales(name: str, given: object, shape: tuple[int, ...]) -> View:
    view = writable(name, given)
    check_shape(name, view, shape, "of the cache, with 1 as its last axis,")
    if view.dtype != "float32":
        raise InputError(f"compute_scales writes float32, and {name} is {view.dtype}.")
    view.known = None
    return view


def starts_rows_of(part: View, whole: View) -> bool:
    """Whether `part` is `whole[..., :n]`."""
    if (part.home, part.dtype, part.shape[:-1]) != (whole.home, whole.dtype, whole.shape[:-1]):
        return False
    return part.shape[-1:] <= whole.shape[-1:] and _placing(part) == _placing(whole)


def _placing(view: View) -> object:
    if view.home == "host":
        return np.asarray(view.data).ctypes.data, view.data.strides
    return view.device, view.handle, view.strides
