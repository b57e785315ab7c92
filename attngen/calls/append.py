"""Read and check the arguments of `append_kv`, before anything is written."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any

import numpy as np

from attngen.base import checks, dtypes
from attngen.base.arrays import Array, View, view_of
from attngen.base.errors import InputError
from attngen.calls.array_checks import (
    bad_page,
    check_rope_tables,
    pages_holding,
    writable,
)
from attngen.calls.caches import read_cache_type, read_scales, row_elements
from attngen.calls.call import Call, lengths_between, read_side_arrays
from attngen.spec import LAYOUTS, Spec
from attngen.spec.caches import CacheType, require_computable_scales
from attngen.spec.operands import APPEND_TAKES, SCALES
from attngen.spec.rope import as_rope, check_length, length_limit, require_one_list, rotated_width

ROW_ARRAYS = ("k_new", "v_new", "k_cache", "v_cache")


def read_append(given: Mapping[str, Any], computes: bool) -> tuple[Spec, Call]:
    """The new tokens count as the queries of both. `computes` is `compute_scales`."""
    if (given["v_cache"] is None) != (given["v_new"] is None):
        raise InputError("v_cache and v_new must both be arrays, or for a latent cache both None.")
    sides = "k" if given["v_cache"] is None else "kv"
    arrays = {f"{x}_new": view_of(f"{x}_new", given[f"{x}_new"]) for x in sides}
    arrays |= {f"{x}_cache": writable(f"{x}_cache", given[f"{x}_cache"]) for x in sides}
    kind = read_cache_type(arrays, [f"{x}_cache" for x in sides], given.get("kv_dtype"))
    takes = tuple(name for name in APPEND_TAKES if given.get(name) is not None)
    if "kv_lens" not in takes:
        raise InputError("append_kv needs kv_lens: each sequence's length before the append.")
    if "cu_seqlens_q" in takes and "page_table" not in takes:
        raise InputError("Packed tokens need a page_table. For a contiguous cache, pass q_lens.")
    layout = checks.one_of("layout", given.get("layout") or "bhsd", LAYOUTS)
    call = Call(arrays, {}, None, layout, *_sizes(arrays, kind, layout, "page_table" in takes))
    read_side_arrays(call, given, [name for name in takes if name not in SCALES])
    read_scales(call, arrays["k_cache"], given, written=computes)
    if rope := as_rope(given.get("rope")):
        require_one_list(rope, "append_kv")
    dims = [arrays[f"{x}_new"].shape[-1] for x in sides]
    dtype = dtypes.kernel_dtype(arrays["k_new"].dtype)
    spec = _spec(tuple(dims), dtype, layout, rope, takes, kind.name)
    if computes:
        require_computable_scales(kind.name)
        if missing := [f"{x}_scale" for x in sides if f"{x}_scale" not in takes]:
            raise InputError(f"compute_scales writes to {missing[0]}, which the call lacks.")
    counts = _new_counts(call)
    _check_room(call, counts)
    if length_limit(rope):
        ends = [int(x.max(initial=-1)) + 1 for _, x in _known_positions(arrays, counts)]
        check_length(rope, max(ends, default=call.kv_len))
    if rope and "rope_cos" in arrays:
        pairs = rotated_width(rope, spec.head_dim) // 2
        check_rope_tables(arrays["rope_cos"], pairs, _known_positions(arrays, counts))
    _check_apart(arrays, sides, "cache")
    if computes:
        _check_apart(arrays, sides, "scale")
    return spec, call


@lru_cache(maxsize=64)
def _spec(dims: tuple[int, ...], *others: Any) -> Spec:
    fields = dict(zip(("dtype", "layout", "rope", "takes", "kv_dtype"), others, strict=True))
    if len(dims) == 2:
        return Spec(head_dim=dims[0], v_head_dim=dims[1], **fields)
    # Which columns are values makes no difference here. Attention finds the keys rotated.
    fields["rope"] = fields["rope"] and replace(fields["rope"], rotate="q")
    return Spec(head_dim=dims[0], v_head_dim=1, v_in_k=True, **fields)


def _sizes(
    arrays: Mapping[str, View], kind: CacheType, layout: str, paged: bool
) -> tuple[int, int, int, int, int]:
    k_new, k_cache = arrays["k_new"], arrays["k_cache"]
    v_new, v_cache = arrays.get("v_new", k_new), arrays.get("v_cache", k_cache)
    heads, length = (-3, -2) if layout == "bhsd" else (-2, -3)
    if k_new.dtype != v_new.dtype:
        raise InputError(
            f"k_new and v_new must share one dtype; found {k_new.dtype} and {v_new.dtype}."
        )
    if not (
        all(len(view.shape) in (3, 4) for view in arrays.values())
        and (k_cache.shape[:-1], k_new.shape[:-1]) == (v_cache.shape[:-1], v_new.shape[:-1])
        and _holds_rows_of(kind, "k_cache", k_cache, k_new)
        and _holds_rows_of(kind, "v_cache", v_cache, v_new)
        and k_cache.shape[heads] == k_new.shape[heads]
        and (paged or k_cache.shape[:-3] == k_new.shape[:-3])
    ):
        found = ", ".join(f"{name} {view.shape}" for name, view in arrays.items())
        raise InputError(
            f'With layout="{layout}", the caches and the new tokens must agree in all but their '
            f"length, and keys and values in all but their last axis; found {found}."
        )
    batch = k_new.shape[0] if len(k_new.shape) == 4 else 1
    return batch, k_new.shape[heads], k_new.shape[heads], k_new.shape[length], k_cache.shape[length]


def _holds_rows_of(kind: CacheType, name: str, cache: View, new: View) -> bool:
    kind.require_whole_blocks("the head size", new.shape[-1])
    return row_elements(kind, name, cache) == new.shape[-1]


def _check_apart(arrays: Mapping[str, View], sides: str, role: str) -> None:
    def clash(a: View, b: View) -> bool:
        if a.home == b.home == "host":
            return bool(np.shares_memory(a.data, b.data))
        return a.data is b.data or (a.address != 0 and a.address == b.address)

    # A cache on the host is a copy by the time that it is written.
    written, new = ([arrays[f"{x}_{part}"] for x in sides] for part in (role, "new"))
    pairs = [*combinations(written, 2), *product([x for x in written if x.home != "host"], new)]
    if written[0].size and new[0].size and any(clash(*x) for x in pairs):
        raise InputError(f"k_{role} and v_{role} must each be an array of its own.")


def _new_counts(call: Call) -> Array | None:
    """Each sequence's new tokens; None if only the device knows."""
    counts: Array | None = np.full(call.batch, call.q_len)
    if offsets := call.arrays.get("cu_seqlens_q"):
        counts = lengths_between("cu_seqlens_q", offsets, call.q_len)
    q_lens = call.arrays.get("q_lens")
    return q_lens.values if q_lens and counts is not None else counts


def _check_room(call: Call, counts: Array | None) -> None:
    lens, table, capacity = call.arrays["kv_lens"], call.arrays.get("page_table"), call.kv_len
    if (held := lens.values) is None or counts is None:
        return
    ends = held.astype(np.int64) + counts
    if (over := ends > capacity).any():
        b = int(over.argmax())
        raise InputError(
            f"Sequence {b} holds {held[b]} keys, so {counts[b]} more exceed the cache's "
            f"capacity of {capacity}. Nothing was written."
        )
    if table is None or (numbers := table.values) is None or not call.batch:
        return
    # On a device, a negative page pads a batch whose size a graph has fixed.
    wrong = (numbers >= call.pages) | ((numbers < 0) & (table.home == "host"))
    for b, entry in np.argwhere(wrong & pages_holding(numbers, call.page_size, held, ends)):
        raise bad_page(numbers, call.pages, b, entry)
    _check_distinct_slots(numbers, call.page_size, (held, ends))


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
