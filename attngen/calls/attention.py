"""Read and check the arguments of one call, before anything is launched."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from attngen.base import checks
from attngen.base.arrays import Array, View, view_of, without_repeats
from attngen.base.errors import InputError
from attngen.calls.array_checks import (
    check_positions,
    check_range,
    check_shape,
    lengths_between,
    narrowed_view,
    paged_capacity,
    read_rope_tables,
    side_array,
    writable,
)
from attngen.program.schedule import Shape
from attngen.spec import LAYOUTS, check_packing
from attngen.spec.operands import MAX_LENGTH, SIDE_ARRAYS, user_table_name

_KINDS = {"mask": "bool", "bias": "float32", "sinks": "float32"}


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
    scale: float | None
    q_offset: int | str | None
    """An integer, "end", "array", or None if it was not given."""
    pages: int = 0
    page_size: int = 0

    def has(self, name: str) -> bool:
        """Whether the call brings what a spec's `takes` calls `name`."""
        return ("rope_cos" if name == "rope_tables" else name) in self.arrays

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:-1], self.arrays["v"].shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:-3], self.heads, self.q_len)


def shape_of(call: Call) -> Shape:
    """Packed sequences count by their mean length."""
    batch = max(call.batch, 1)
    q_len, kv_len = (
        -(-length // batch) if f"cu_seqlens_{side}" in call.arrays else length
        for side, length in (("q", call.q_len), ("kv", call.kv_len))
    )
    return Shape(batch, call.heads, q_len, kv_len)


def read_call(q: Any, k: Any, v: Any, layout: str, options: Mapping[str, Any]) -> Call:
    """`options` may hold more than the per-call keywords; None means absent."""
    arrays = {"q": view_of("q", q), "k": view_of("k", k), "v": view_of("v", v)}
    scale = options.get("scale")
    call = Call(
        arrays,
        {},
        None,
        layout,
        *_sizes(
            arrays["q"], arrays["k"], arrays["v"], layout, options.get("page_table") is not None
        ),
        scale=None if scale is None else checks.finite("scale", scale),
        q_offset=None,
    )
    for name in SIDE_ARRAYS:
        if (given := options.get(name)) is not None:
            arrays[name] = side_array(name, given, _KINDS.get(name, "int32"))
    if (q_offset := options.get("q_offset")) is not None:
        _read_offset(call, q_offset)
    if len(arrays) > 3:
        _check_side_arrays(call)
    if (tables := options.get("rope_tables")) is not None:
        arrays |= read_rope_tables(tables)
    if (inputs := options.get("inputs")) is not None:
        _read_inputs(call, inputs)
    if (out := options.get("out")) is not None:
        call.out = writable("out", out)
        check_shape("out", call.out, call.out_shape, "of q, with v's last axis,")
    return call


def _sizes(q: View, k: View, v: View, layout: str, paged: bool) -> tuple[int, int, int, int, int]:
    bhsd = checks.one_of("layout", layout, LAYOUTS) == "bhsd"
    heads, length = (-3, -2) if bhsd else (-2, -3)

    def mismatch(problem: str) -> InputError:
        axes = "heads, length" if bhsd else "length, heads"
        return InputError(
            f"{problem}; found q {q.shape}, k {k.shape} and v {v.shape}. "
            f'With layout="{layout}" the axes are [batch, {axes}, dim], and batch may be left out.'
        )

    if paged and not (len(q.shape) in (3, 4) and len(k.shape) == len(v.shape) == 4):
        raise mismatch("With a page_table, k and v are 4-D pools whose batch axis counts pages")
    if not paged and not 3 <= len(q.shape) == len(k.shape) == len(v.shape) <= 4:
        raise mismatch("q, k and v must all have 4 axes, or all have 3")
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v must share one dtype; found {q.dtype}, {k.dtype}, {v.dtype}.")
    if k.shape[:-1] != v.shape[:-1]:
        raise mismatch("k and v must agree in batch, heads and length")
    if q.shape[-1] != k.shape[-1]:
        raise mismatch("q and k must share one head_dim")
    if not paged and q.shape[:-3] != k.shape[:-3]:
        raise mismatch("q and k must share one batch size")
    q_heads, kv_heads = q.shape[heads], k.shape[heads]
    if q_heads != kv_heads and not (0 < kv_heads < q_heads and q_heads % kv_heads == 0):
        raise mismatch(f"The {q_heads} query heads must be a multiple of the {kv_heads} KV heads")
    batch = q.shape[0] if len(q.shape) == 4 else 1
    return batch, q_heads, kv_heads, q.shape[length], k.shape[length]


def _read_offset(call: Call, q_offset: object) -> None:
    if isinstance(q_offset, str):
        if q_offset != "end":
            raise InputError(
                f'q_offset must be an integer, a [batch] array or "end"; found {q_offset!r}. '
                "To align queries with the first key, pass 0."
            )
        call.q_offset = q_offset
    elif isinstance(q_offset, numbers.Number):
        call.q_offset = checks.integer("q_offset", q_offset, -MAX_LENGTH, MAX_LENGTH)
    else:
        view = side_array("q_offset", q_offset, "int32")
        if view.home == "host" and not view.shape:
            _read_offset(call, int(view.data))
        else:
            call.arrays["q_offset"], call.q_offset = view, "array"


def _check_side_arrays(call: Call) -> None:
    arrays = call.arrays
    check_packing(arrays)
    q_rows, kv_rows = _sequence_lengths(call) if "cu_seqlens_q" in arrays else (None, None)
    if "page_table" in arrays:
        call.pages, call.page_size = arrays["k"].shape[0], call.kv_len
        call.kv_len = paged_capacity(arrays["page_table"], arrays["k"], call.batch, call.page_size)
    limits = {
        "q_lens": (0, call.q_len if q_rows is None else q_rows),
        "kv_lens": (0, call.kv_len if kv_rows is None else kv_rows),
        "q_offset": (-MAX_LENGTH, MAX_LENGTH),
    }
    for name, (low, high) in limits.items():
        if name in arrays:
            check_shape(name, arrays[name], (call.batch,), "[batch]")
            check_range(name, arrays[name], low, high)
    if "sinks" in arrays:
        check_shape("sinks", arrays["sinks"], (call.heads,), "[query heads]")
    for side, length in (("q", call.q_len), ("kv", call.kv_len)):
        if (name := f"{side}_positions") in arrays:
            check_positions(name, arrays[name], call.batch, length, f"cu_seqlens_{side}" in arrays)
    for name in ("mask", "bias"):
        if name in arrays:
            _check_broadcast(name, arrays[name].shape, call, q_rows, kv_rows)
            arrays[name] = narrowed_view(name, without_repeats(arrays[name]))


def _sequence_lengths(call: Call) -> tuple[Array | None, Array | None]:
    """For packed sequences: sets the batch size, and returns the lengths that the host knows."""
    if call.layout != "bshd" or len(call.arrays["q"].shape) != 3:
        raise InputError('Packed sequences are 3-D arrays [tokens, heads, dim] with layout="bshd".')
    q_offsets, kv_offsets = call.arrays["cu_seqlens_q"], call.arrays.get("cu_seqlens_kv")
    q_rows = lengths_between("cu_seqlens_q", q_offsets, call.q_len)
    call.batch = q_offsets.size - 1
    if kv_offsets is None:
        return q_rows, None
    check_shape("cu_seqlens_kv", kv_offsets, q_offsets.shape, "of cu_seqlens_q, [batch + 1]")
    return q_rows, lengths_between("cu_seqlens_kv", kv_offsets, call.kv_len)


def _check_broadcast(name: str, shape: tuple[int, ...], call: Call, *rows: Any) -> None:
    full = (call.batch, call.heads, call.q_len, call.kv_len)
    least = list(full)
    for axis, side, lengths in zip((2, 3), ("q", "kv"), rows, strict=True):
        if f"cu_seqlens_{side}" in call.arrays:
            # Indices restart in each sequence, so the array need only cover the longest.
            least[axis] = min(full[axis], 1) if lengths is None else lengths.max()
    sizes = zip(shape[::-1], least[::-1], full[::-1], strict=False)
    if len(shape) > 4 or not all(size == 1 or low <= size <= high for size, low, high in sizes):
        raise InputError(
            f"{name} must broadcast to [batch, heads, q_len, kv_len] = {full}; found {shape}."
        )


def _read_inputs(call: Call, inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map names to arrays; found {checks.shown(inputs)}.")
    for name, given in inputs.items():
        label = f"inputs[{name!r}]"
        view = narrowed_view(label, without_repeats(side_array(label, given, None)))
        if len(view.shape) > 4:
            raise InputError(f"{label} may have at most 4 axes; found {view.shape}.")
        if view.size == 0 and call.batch * call.heads * call.q_len * call.kv_len:
            raise InputError(f"{label} is empty, so no index into it is valid.")
        call.inputs[name] = call.arrays[user_table_name(name)] = view
