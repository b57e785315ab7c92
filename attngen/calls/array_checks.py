"""Checks of single array arguments, which attention calls and cache appends share."""

from typing import Any

import numpy as np

from attngen.base import checks, dtypes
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
    # Arrays that may be broadcast are narrowed later, once their repeats are cut away.
    return view if name in ("mask", "bias") or kind is None else narrowed_view(name, view)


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
    return view


def check_shape(name: str, view: View, shape: tuple[int, ...], meaning: str) -> None:
    if view.shape != shape:
        raise InputError(f"{name} must have the shape {meaning} = {shape}; found {view.shape}.")


def check_range(name: str, view: View, low: int, high: Any) -> None:
    if (values := view.values) is not None and (wrong := (values < low) | (values > high)).any():
        index = int(wrong.argmax())
        limit = np.broadcast_to(high, view.shape)[index]
        raise InputError(f"{name}[{index}] must be from {low} to {limit}; found {values[index]}.")


def lengths_between(name: str, offsets: View, total: int) -> Array | None:
    """The lengths of packed sequences; None if only a device has the offsets."""
    if len(offsets.shape) != 1 or offsets.size < 2:
        raise InputError(
            f"{name} must have the shape [batch + 1], for a batch of at least 1; found "
            f"{offsets.shape}."
        )
    if (values := offsets.values) is None:
        return None
    lengths: Array = np.diff(values.astype(np.int64))
    if values[0] != 0 or lengths.min() < 0 or values[-1] > total:
        raise InputError(
            f"{name} must start at 0, never decrease, and end within the {total} tokens; "
            f"found {checks.shown(values.tolist())}."
        )
    return lengths


def check_positions(name: str, view: View, batch: int, length: int, packed: bool) -> None:
    if view.shape not in ((length,), (1, length), (1 if packed else batch, length)):
        wanted = f"[length] or [batch, length] = {batch, length}"
        raise InputError(
            f"{name} must have the shape {f'[tokens] = ({length},)' if packed else wanted}; found "
            f"{view.shape}."
        )


def read_rope_tables(tables: object) -> dict[str, View]:
    if not isinstance(tables, tuple | list) or len(tables) != 2:
        raise InputError(f"rope_tables must be a pair (cos, sin); found {checks.shown(tables)}.")
    cos, sin = (side_array("rope_tables", table, "float32") for table in tables)
    if len(cos.shape) != 2 or cos.shape != sin.shape or not cos.size:
        raise InputError(
            "rope_tables must both have the shape [positions, dim / 2], and not be empty; found "
            f"{cos.shape} and {sin.shape}."
        )
    return {"rope_cos": cos, "rope_sin": sin}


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


def paged_capacity(table: View, pool: View, batch: int, page_size: int) -> int:
    """The keys that a sequence's line of the page table has room for."""
    if len(pool.shape) != 4 or not pool.shape[0] or not page_size:
        raise InputError(
            "With a page_table, keys and values are 4-D pools whose batch axis counts pages and "
            f"whose length is the page size, and neither may be 0; found {pool.shape}."
        )
    if len(table.shape) != 2 or table.shape[0] != batch:
        raise InputError(
            f"page_table must have the shape [batch, max_pages], for a batch of {batch}; found "
            f"{table.shape}."
        )
    return table.shape[1] * page_size


def pages_holding(table: Array, page_size: int, first: Any, end: Any) -> Array:
    """Which entries of a page table hold each sequence's keys from `first` up to `end`."""
    starts = np.arange(table.shape[1]) * page_size
    first, end = np.reshape(first, (-1, 1)), np.reshape(end, (-1, 1))
    return np.asarray(np.maximum(starts, first) < np.minimum(starts + page_size, end))


def bad_page(table: Array, pages: int, b: int, entry: int) -> InputError:
    return InputError(
        f"page_table[{b}, {entry}] must be a page from 0 to {pages - 1}; found {table[b, entry]}."
    )
