"""A checked call, and its side arrays, which attention and append read alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attngen.base import checks
from attngen.base.arrays import Array, View, without_repeats
from attngen.base.errors import InputError
from attngen.calls.array_checks import check_range, narrowed_view, side_array
from attngen.spec import check_packing
from attngen.spec.operands import OPERANDS, PAIR_AXES, Operand, axes_of

_SHOWN = {"boundaries": "batch + 1", "one": "1", "heads": "query heads"}


@dataclass(slots=True)
class Call:
    arrays: dict[str, View]
    """The inputs, under the names that a manifest gives them."""
    inputs: dict[str, View]
    """The user's tables again, under the user's names."""
    out: View | None
    layout: str
    batch: int
    """For packed sequences, their number."""
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    """For a paged cache, the keys that the page table has room for."""
    scale: float | None = None
    q_offset: int | str | None = None
    """An integer, "end", "array", or None if it was not given."""
    pages: int = 0
    page_size: int = 0
    table_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Those of `inputs` as they were given, before their broadcast axes were cut to 1."""
    given_tables: dict[str, object] = field(default_factory=dict)
    """The caller's own objects, by which a later call knows them."""
    was_read_back: bool = False
    """Whether a check relied on values that may change unseen."""
    kv_dtype: str = ""
    bias_dtype: str | None = None
    """As it was given. A host array has been widened since."""
    v_head_dim: int = 0
    v_in_k: bool = False
    """If `arrays` has a v even so, it is a view of k."""
    uniform_scales: dict[str, float] = field(default_factory=dict)
    """k_scale and v_scale, where they are numbers."""

    def has(self, name: str) -> bool:
        """Whether the call brings what a spec's `takes` calls `name`."""
        array = "rope_cos" if name == "rope_tables" else name
        return array in self.arrays or name in self.uniform_scales

    @property
    def sizes(self) -> dict[str, int]:
        names = (*PAIR_AXES, "pages", "page_size")
        return {name: getattr(self, name) for name in names}

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:-1], self.v_head_dim)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:-3], self.heads, self.q_len)


def read_side_arrays(call: Call, given: Mapping[str, Any], keywords: Iterable[str]) -> None:
    """Adds those that are given to the call, and settles the sizes that they decide."""
    arrays, names = call.arrays, []
    for name in keywords:
        if (array := given.get(name)) is None:
            continue
        if name == "rope_tables":
            arrays |= _rope_tables(array)
        else:
            names.append(name)
            arrays[name] = side_array(name, array, OPERANDS[name].dtype)
    if "bias" in names:
        call.bias_dtype = arrays["bias"].dtype
    if not names:
        return
    check_packing(arrays)
    rows = _sequence_lengths(call) if "cu_seqlens_q" in arrays else {}
    if table := arrays.get("page_table"):
        call.pages, call.page_size = _pool_sizes(call)
        call.kv_len = call.page_size * (table.shape[-1] if table.shape else 0)
    sizes = call.sizes | {"boundaries": call.batch + 1, "one": 1}
    for name in names:
        operand = OPERANDS[name]
        _check_axes(operand, call, sizes, rows)
        view = without_repeats(arrays[name]) if operand.broadcasts else arrays[name]
        arrays[name] = narrowed_view(name, view)
        if operand.values:
            low, high = operand.values
            known = rows.get(high) if isinstance(high, str) else high
            check_range(name, arrays[name], low, sizes[str(high)] if known is None else known)


def _check_axes(
    operand: Operand, call: Call, sizes: Mapping[str, int], rows: Mapping[str, Array | None]
) -> None:
    shape, axes = call.arrays[operand.name].shape, axes_of(operand.name, call.arrays)
    free = operand.broadcasts and (*operand.broadcasts, "one")
    missing = len(axes) - len(shape)
    fits = missing >= 0 and all(axis in free for axis in axes[:missing])
    for axis, size in zip(axes[::-1], shape[::-1], strict=False):
        least = full = sizes.get(axis, size)
        if axis in rows and not operand.by_token:
            # Indices restart in each sequence, so the array need only cover the longest.
            least = min(full, 1) if (lengths := rows[axis]) is None else lengths.max()
        fits &= least <= size <= full or (size == 1 and axis in free)
    if not fits:
        names = ", ".join(_SHOWN.get(axis, axis) for axis in axes)
        wanted = tuple(sizes.get(axis, axis) for axis in axes)
        is_loose = operand.broadcasts == operand.axes
        raise InputError(
            f"{operand.name} must {'broadcast to' if is_loose else 'have the shape'} [{names}] = "
            f"{wanted}{', or leave the first axis out' * bool(free and not is_loose)}; "
            f"found {shape}."
        )


def _sequence_lengths(call: Call) -> dict[str, Array | None]:
    """For packed sequences: sets the batch size, and returns the lengths that the host knows."""
    arrays, first = call.arrays, next(iter(call.arrays.values()))
    if call.layout != "bshd" or len(first.shape) != 3:
        raise InputError('Packed sequences are 3-D arrays [tokens, heads, dim] with layout="bshd".')
    call.batch = arrays["cu_seqlens_q"].size - 1
    rows = {}
    for side, total in (("q", call.q_len), ("kv", call.kv_len)):
        if offsets := arrays.get(name := f"cu_seqlens_{side}"):
            if side == "kv":
                _check_axes(OPERANDS[name], call, {"boundaries": call.batch + 1}, {})
            rows[f"{side}_len"] = lengths_between(name, offsets, total)
    return rows


def _pool_sizes(call: Call) -> tuple[int, int]:
    """The pages, and their size."""
    pool = call.arrays.get("k") or call.arrays["k_cache"]
    if len(pool.shape) != 4 or not pool.shape[0] or not call.kv_len:
        raise InputError(
            "With a page_table, keys and values are 4-D pools whose batch axis counts pages and "
            f"whose length is the page size, and neither may be 0; found {pool.shape}."
        )
    return pool.shape[0], call.kv_len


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


def _rope_tables(tables: object) -> dict[str, View]:
    if not isinstance(tables, tuple | list) or len(tables) != 2:
        raise InputError(f"rope_tables must be a pair (cos, sin); found {checks.shown(tables)}.")
    cos, sin = (
        narrowed_view("rope_tables", side_array("rope_tables", table, "float32"))
        for table in tables
    )
    if len(cos.shape) != 2 or cos.shape != sin.shape or not cos.size:
        raise InputError(
            "rope_tables must both have the shape [positions, dim / 2], and not be empty; found "
            f"{cos.shape} and {sin.shape}."
        )
    return {"rope_cos": cos, "rope_sin": sin}
