"""Attention in float64 numpy, a block of rows at a time.

It calls the user's own functions and spells out causal and window itself, so that a fault in
tracing or lowering cannot appear on both sides of a test.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from attngen.arrays import Array, narrowed, to_host
from attngen.call import SIDE_ARRAYS, Call
from attngen.expr.numbers import as_numbers, as_table
from attngen.lowering import MAX_LENGTH
from attngen.spec import Spec, default_scale

# Scores in one block: 16 MB each for the handful of arrays that a block needs.
_BLOCK_SCORES = 2**21


@dataclass(frozen=True)
class Block:
    """Some rows of one head, with every valid key of their sequence."""

    place: tuple[int, int, slice]
    """Where the rows lie in a [batch, heads, length, ...] array."""
    q: Array
    k: Array
    v: Array
    scale: float
    capped: Array
    """The scores before the bias and score_mod."""
    scores: Array
    """Minus infinity where a pair is hidden."""
    weights: Array
    sums: Array
    """Each row's sum of exp(score - its maximum), the sink included."""
    lse: Array
    out: Array


def solve(spec: Spec, call: Call) -> tuple[Array, Array]:
    """The output and the log-sum-exp, in the shapes that a kernel gives them."""
    out, lse = np.zeros(call.out_shape), np.full(call.lse_shape, -np.inf)
    for block in blocks(spec, call):
        as_bhsd(out, call.layout)[block.place] = block.out
        lse.reshape(-1, call.heads, call.q_len)[block.place] = block.lse
    return out, lse


def as_bhsd(array: Array, layout: str) -> Array:
    array = array if array.ndim == 4 else array[None]
    return array if layout == "bhsd" else array.transpose(0, 2, 1, 3)


def blocks(spec: Spec, call: Call) -> Iterator[Block]:
    q, k, v = (as_bhsd(to_host(call.arrays[name]), call.layout) for name in "qkv")
    scale = default_scale(spec) if call.scale is None else call.scale
    held, k_head, v_head = None, k, v
    for rows in row_groups(spec, call):
        array_batch, h, _ = rows.place
        if held != (keys := (array_batch, h // spec.q_heads_per_kv, rows.keys)):
            held, k_head, v_head = keys, k[keys].astype(np.float64), v[keys].astype(np.float64)
        q_rows = q[rows.place].astype(np.float64)
        with np.errstate(all="ignore"):
            capped = q_rows @ k_head.T * scale
            if spec.softcap is not None:
                capped = spec.softcap * np.tanh(capped / spec.softcap)
            scores = np.where(rows.visible(), rows.adjusted(capped), -np.inf)
            weights, sums, lse = _softmax(scores, rows.sink)
            out = np.where(weights.any(axis=1, keepdims=True), weights @ v_head, 0)
        yield Block(
            rows.place, q_rows, k_head, v_head, scale, capped, scores, weights, sums, lse, out
        )


def visible_pairs(spec: Spec, call: Call) -> int:
    return sum(int(np.count_nonzero(rows.visible())) for rows in row_groups(spec, call))


@dataclass(frozen=True)
class RowGroup:
    """Some valid rows of one head, with all that decides their masks and scores."""

    spec: Spec
    arrays: dict[str, Array]
    tables: dict[str, Any]
    place: tuple[int, int, slice]
    keys: slice
    b: int
    rows: Array
    """Counted within the sequence, as a column."""
    offset: int

    @property
    def sink(self) -> float:
        if not self.spec.sinks:
            return -np.inf
        return float(narrowed("sinks", self.arrays["sinks"])[self.place[1]])

    @property
    def kv_idx(self) -> Array:
        return np.arange(self.keys.stop - self.keys.start)[None, :]

    def visible(self) -> Array:
        spec, q_idx, kv_idx = self.spec, self.rows + self.offset, self.kv_idx
        visible = np.ones((q_idx.size, kv_idx.size), bool)
        left, right = spec.window or (None, None)
        if spec.causal:
            visible &= kv_idx <= q_idx
        if left is not None:
            visible &= kv_idx >= q_idx - min(left, 2**62)
        if right is not None:
            visible &= kv_idx <= q_idx + min(right, 2**62)
        if spec.mask_mod is not None and visible.size:
            visible &= self._call(spec.mask_mod)
        if "mask" in self.arrays:
            visible &= self._part("mask")
        if "bias" in self.arrays:
            visible &= self._part("bias") != -np.inf
        return visible

    def adjusted(self, scores: Array) -> Array:
        if "bias" in self.arrays:
            scores = scores + self._part("bias")
        if self.spec.score_mod is not None and scores.size:
            scores = self._call(self.spec.score_mod, scores).astype(np.float64)
        return scores

    def _part(self, name: str) -> Array:
        array = self.arrays[name]
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        indices: tuple[Any, ...] = (self.b, self.place[1], self.rows, self.kv_idx)
        return narrowed(name, array[tuple(map(np.minimum, indices, np.subtract(array.shape, 1)))])

    def _call(self, function: Callable[..., Any], *score: Array) -> Array:
        indices = (self.b, self.place[1], self.rows + self.offset, self.kv_idx)
        with np.errstate(all="ignore"):
            return np.asarray(function(*map(as_numbers, (*score, *indices)), **self.tables))


def row_groups(spec: Spec, call: Call) -> Iterator[RowGroup]:
    names = call.arrays.keys() & {*SIDE_ARRAYS, "q_offset"}
    arrays = {name: to_host(call.arrays[name]) for name in names}
    tables = {name: as_table(narrowed(name, to_host(view))) for name, view in call.inputs.items()}
    for b in range(call.batch):
        array_batch = 0 if "cu_seqlens_q" in arrays else b
        q_start, q_len = _span(arrays, "q", b, call.q_len)
        kv_start, kv_len = _span(arrays, "kv", b, call.kv_len)
        keys = slice(kv_start, kv_start + kv_len)
        offset = call.q_offset if isinstance(call.q_offset, int) else kv_len - q_len
        if "q_offset" in arrays:
            offset = min(max(int(arrays["q_offset"][b]), -MAX_LENGTH), MAX_LENGTH)
        step = max(_BLOCK_SCORES // max(kv_len, 1), 1)
        for h, first in product(range(call.heads), range(0, q_len, step)):
            rows = np.arange(first, min(first + step, q_len))[:, None]
            place = (array_batch, h, slice(q_start + first, q_start + first + len(rows)))
            yield RowGroup(spec, arrays, tables, place, keys, b, rows, offset)


def _span(host: dict[str, Array], side: str, b: int, total: int) -> tuple[int, int]:
    """Where sequence `b` starts, and its valid length, clamped as kernels clamp device arrays."""
    start, end = 0, total
    if (offsets := host.get(f"cu_seqlens_{side}")) is not None:
        start, end = (min(max(int(x), 0), total) for x in (offsets[b] if b else 0, offsets[b + 1]))
    lens = host.get(f"{side}_lens")
    return start, max(end - start if lens is None else min(int(lens[b]), end - start), 0)


def _softmax(scores: Array, sink: float) -> tuple[Array, Array, Array]:
    top = scores.max(axis=1, keepdims=True, initial=sink)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    sums = weights.sum(axis=1, keepdims=True) + np.exp(sink - top)
    weights /= np.where(sums == 0, 1, sums)
    return weights, sums, (top + np.log(sums))[:, 0]
