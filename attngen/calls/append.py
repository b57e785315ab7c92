"""Read and check the arguments of `append_kv`, before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.base import checks, dtypes
from attngen.base.arrays import Array, View, view_of
from attngen.base.errors import InputError
from attngen.calls.array_checks import (
    bad_page,
    check_positions,
    check_range,
    check_rope_tables,
    check_shape,
    lengths_between,
    paged_capacity,
    pages_holding,
    read_rope_tables,
    side_array,
    writable,
)
from attngen.spec import LAYOUTS, Spec
from attngen.spec.operands import MAX_LENGTH
from attngen.spec.rope import as_rope, require_one_list, rotated_width

_INDEX_ARRAYS = ("kv_lens", "page_table", "q_lens", "cu_seqlens_q", "q_positions")


@dataclass(frozen=True)
class AppendCall:
    spec: Spec
    """The sizes, type, layout, rotation and side arrays. The new tokens count as its queries."""
    arrays: dict[str, View]
    sizes: dict[str, int]


def read_append(given: Mapping[str, Any]) -> AppendCall:
    arrays = {name: writable(name, given[name]) for name in ("k_cache", "v_cache")}
    arrays |= {name: view_of(name, given[name]) for name in ("k_new", "v_new")}
    takes = [name for name in _INDEX_ARRAYS if given[name] is not None]
    if "kv_lens" not in takes:
        raise InputError("append_kv needs kv_lens: each sequence's length before the append.")
    arrays |= {name: side_array(name, given[name], "int32") for name in takes}
    if given["rope_tables"] is not None:
        arrays |= read_rope_tables(given["rope_tables"])
        takes.append("rope_tables")
    layout = checks.one_of("layout", given["layout"] or "bhsd", LAYOUTS)
    sizes = _sizes(arrays, layout)
    if rope := as_rope(given["rope"]):
        require_one_list(rope, "append_kv")
    k_new, v_new = arrays["k_new"], arrays["v_new"]
    if "cu_seqlens_q" in takes and "page_table" not in takes:
        raise InputError("Packed tokens need a page_table. For a contiguous cache, pass q_lens.")
    spec = Spec(
        head_dim=k_new.shape[-1],
        v_head_dim=v_new.shape[-1],
        dtype=dtypes.kernel_dtype(k_new.dtype),
        layout=layout,
        rope=rope,
        takes=tuple(takes),
    )
    counts = _new_counts(arrays, sizes)
    _check_room(arrays, sizes, counts)
    if "q_positions" in arrays:
        packed = "cu_seqlens_q" in arrays
        check_positions(
            "q_positions", arrays["q_positions"], sizes["batch"], sizes["q_len"], packed
        )
    if rope and "rope_cos" in arrays:
        pairs = rotated_width(rope, spec.head_dim) // 2
        check_rope_tables(arrays["rope_cos"], pairs, _known_positions(arrays, counts))
    return AppendCall(spec, arrays, sizes)


def _sizes(arrays: Mapping[str, View], layout: str) -> dict[str, int]:
    names = ("k_cache", "v_cache", "k_new", "v_new")
    k_cache, v_cache, k_new, v_new = views = [arrays[name] for name in names]
    heads, length = (-3, -2) if layout == "bhsd" else (-2, -3)
    if len({view.dtype for view in views}) > 1:
        found = ", ".join(view.dtype for view in views)
        raise InputError(f"The caches and the new tokens must share one dtype; found {found}.")
    if not (
        all(len(view.shape) in (3, 4) for view in views)
        and (k_cache.shape[:-1], k_new.shape[:-1]) == (v_cache.shape[:-1], v_new.shape[:-1])
        and (k_cache.shape[-1], v_cache.shape[-1]) == (k_new.shape[-1], v_new.shape[-1])
        and k_cache.shape[heads] == k_new.shape[heads]
        and ("page_table" in arrays or k_cache.shape[:-3] == k_new.shape[:-3])
    ):
        found = ", ".join(f"{name} {arrays[name].shape}" for name in names)
        raise InputError(
            f'With layout="{layout}", the caches and the new tokens must agree in all but their '
            f"length, and keys and values in all but their last axis; found {found}."
        )
    batch = k_new.shape[0] if len(k_new.shape) == 4 else 1
    if offsets := arrays.get("cu_seqlens_q"):
        if layout != "bshd" or len(k_new.shape) != 3:
            raise InputError(
                'Packed tokens are 3-D arrays [tokens, heads, dim] with layout="bshd".'
            )
        lengths_between("cu_seqlens_q", offsets, k_new.shape[length])
        batch = offsets.size - 1
    sizes = dict(batch=batch, heads=k_new.shape[heads], q_len=k_new.shape[length])
    if "page_table" not in arrays:
        return sizes | {"kv_len": k_cache.shape[length]}
    page_size = k_cache.shape[length]
    capacity = paged_capacity(arrays["page_table"], k_cache, batch, page_size)
    return sizes | dict(kv_len=capacity, pages=k_cache.shape[0], page_size=page_size)


def _new_counts(arrays: Mapping[str, View], sizes: Mapping[str, int]) -> Array | None:
    """Each sequence's new tokens; None if only the device knows."""
    counts: Array | None = np.full(sizes["batch"], sizes["q_len"])
    if offsets := arrays.get("cu_seqlens_q"):
        counts = lengths_between("cu_seqlens_q", offsets, sizes["q_len"])
    if q_lens := arrays.get("q_lens"):
        check_shape("q_lens", q_lens, (sizes["batch"],), "[batch]")
        check_range("q_lens", q_lens, 0, sizes["q_len"] if counts is None else counts)
        counts = None if counts is None else q_lens.values
    return counts


def _check_room(arrays: Mapping[str, View], sizes: Mapping[str, int], counts: Array | None) -> None:
    lens, table, capacity = arrays["kv_lens"], arrays.get("page_table"), sizes["kv_len"]
    check_shape("kv_lens", lens, (sizes["batch"],), "[batch]")
    check_range("kv_lens", lens, 0, min(capacity, MAX_LENGTH))
    if (held := lens.values) is None or counts is None:
        return
    ends = held.astype(np.int64) + counts
    if (over := ends > capacity).any():
        b = int(over.argmax())
        raise InputError(
            f"Sequence {b} holds {held[b]} keys, so {counts[b]} more exceed the cache's "
            f"capacity of {capacity}. Nothing was written."
        )
    if table is None or (numbers := table.values) is None or not sizes["batch"]:
        return
    # On a device, a negative page pads a batch whose size a graph has fixed.
    wrong = (numbers >= sizes["pages"]) | ((numbers < 0) & (table.home == "host"))
    for b, entry in np.argwhere(wrong & pages_holding(numbers, sizes["page_size"], held, ends)):
        raise bad_page(numbers, sizes["pages"], b, entry)
    _check_distinct_slots(numbers, sizes["page_size"], (held, ends))


def _check_distinct_slots(table: Array, page_size: int, keys: tuple[Array, Array]) -> None:
    places = [np.divmod(np.arange(first, end), page_size) for first, end in zip(*keys, strict=True)]
    slots = [
        table[b, entry].astype(np.int64) * page_size + row for b, (entry, row) in enumerate(places)
    ]
    taken = np.concatenate(slots)
    values, uses = np.unique(taken[taken >= 0], return_counts=True)
    if (uses > 1).any():
        raise InputError(
            f"Two new tokens would go to one slot of page {values[uses.argmax()] // page_size}. "
            "Give each sequence its own copy of a shared page before appending to it."
        )


def _known_positions(arrays: Mapping[str, View], counts: Array | None) -> list[tuple[str, Array]]:
    given, lens, offsets = (arrays.get(n) for n in ("q_positions", "kv_lens", "cu_seqlens_q"))
    source = given or lens
    if counts is None or source is None or (values := source.values) is None:
        return []
    if given is None:
        return [("positions", values[b] + np.arange(n)) for b, n in enumerate(counts)]
    lines, starts = np.atleast_2d(values), offsets.values if offsets else np.zeros_like(counts)
    assert starts is not None, "the counts are known"
    return [
        ("q_positions", lines[b % len(lines), starts[b] : starts[b] + count])
        for b, count in enumerate(counts)
    ]
