"""Checks of single array arguments, which attention calls and cache appends share."""

from typing import Any

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array, Known, View, host_view, narrowed, view_of, without_repeats
from attngen.base.errors import InputError

_KIND_FIXES = {
    "bool": "booleans, True where the key is visible. Pass an additive mask as `bias`",
    "float32": "floats",
    "int32": "integers",
}


def side_array(name: str, given: object, kind: str | None) -> View:
    """An array whose type is of this `kind`: "bool", "int32" or "float32". None admits all."""
    view = view_of(name, given)
    found = dtypes.table_dtype(view.dtype)
    if kind and view.size == 0 and view.home == "host":
        return host_view(view.data.astype(kind))
    if found is None or (kind and found != kind):
        wanted = _KIND_FIXES[kind] if kind else "booleans, integers or floats"
        raise InputError(f"{name} has the type {view.dtype}, but must hold {wanted}.")
    return view


def narrowed_view(name: str, view: View) -> View:
    if view.home != "host":
        return view
    narrow = host_view(narrowed(name, view.data))
    narrow.known = Known(view.data) if narrow.dtype == "float32" != view.dtype else None
    return narrow


def writable(name: str, given: object) -> View:
    view = view_of(name, given)
    if isinstance(given, list | tuple) or (view.home == "host" and not view.data.flags.writeable):
        raise InputError(f"{name} must be an array that can be written to.")
    if view.size and without_repeats(view).shape != view.shape:
        raise InputError(f"{name} is a broadcast view, so its elements would overwrite each other.")
    strides, reach = view.data.strides if view.home == "host" else view.strides, 1
    # Each axis must step over all that those with shorter strides reach.
    for stride, size in sorted(zip(map(abs, strides), view.shape, strict=True)):
        if view.size and size > 1 and stride < reach:
            raise InputError(f"{name} has the strides {strides}, with which it may overlap itself.")
        reach += (size - 1) * stride
    return view


def check_shape(name: str, view: View, shape: tuple[int, ...], meaning: str) -> None:
    if view.shape != shape:
        raise InputError(f"{name} must have the shape {meaning} = {shape}; found {view.shape}.")


def check_range(name: str, view: View, low: int, high: Any) -> None:
    if (values := view.values) is not None and (wrong := (values < low) | (values > high)).any():
        index = int(wrong.argmax())
        limit = np.broadcast_to(high, view.shape)[index]
        raise InputError(f"{name}[{index}] must be from {low} to {limit}; found {values[index]}.")


def check_rope_tables(cos: View, pairs: int, used: list[tuple[str, Array]]) -> None:
    """`used` names the positions that the host knows to be in use."""
    length, columns = cos.shape
    if columns != pairs:
        raise InputError(
            f"rope_tables must have one column for each of the {pairs} pairs; found {columns}."
            + " Tables that repeat each angle need cutting to half." * (columns == 2 * pairs)
        )
    for name, positions in used:
        if positions.size and not 0 <= positions.min() <= positions.max() < length:
            raise InputError(
                f"The {name} run from {positions.min()} to {positions.max()}, and rope_tables "
                f"cover 0 to {length - 1}."
            )


def pages_holding(table: Array, page_size: int, first: Any, end: Any) -> Array:
    """Which entries of a page table hold each sequence's keys from `first` up to `end`."""
    starts = np.arange(table.shape[1]) * page_size
    first, end = np.reshape(first, (-1, 1)), np.reshape(end, (-1, 1))
    return np.asarray(np.maximum(starts, first) < np.minimum(starts + page_size, end))


def bad_page(table: Array, pages: int, b: int, entry: int) -> InputError:
    return InputError(
        f"page_table[{b}, {entry}] must be a page from 0 to {pages - 1}; found {table[b, entry]}."
    )
