"""Attention in float64 numpy, a block of rows at a time.

It calls the user's own functions and spells out causal and window itself, so that a fault in
tracing or lowering cannot appear on both sides of a test.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from attngen.base.arrays import Array, own_values, to_host
from attngen.calls.call import Call
from attngen.calls.sequences import Sequence, sequences, side_arrays
from attngen.expr.numbers import as_numbers, as_table
from attngen.oracle.caches import keys_and_values
from attngen.spec import Spec, default_scale
from attngen.spec.rope import Rope, magnitude

# Scores in one block: 16 MB each for the handful of arrays that a block needs.
_BLOCK_SCORES = 2**21


@dataclass(frozen=True)
class Block:
    """Some rows of one head, with every valid key of their sequence."""

    rows: "RowGroup"
    q: Array
    k: Array
    v: Array
    scale: float
    capped: Array
    """The scores before the bias and score_mod."""
    scores: Array
    """Minus infinity where a pair is hidden."""
    weights: Array
    kept: Array | float
    """What dropout multiplies each weight by."""
    sums: Array
    """Each row's sum of exp(score - its maximum), the sink included."""
    lse: Array
    out: Array

    @property
    def place(self) -> tuple[int, int, slice]:
        """Where the rows lie in a [batch, heads, length, ...] array."""
        return self.rows.place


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


def blocks(spec: Spec, call: Call, groups: "Iterable[RowGroup] | None" = None) -> Iterator[Block]:
    """Those of `groups`, or else of the whole call."""
    q, k, v = (as_bhsd(x, call.layout) for x in (to_host(call.arrays["q"]), *keys_and_values(call)))
    scale = default_scale(spec) if call.scale is None else call.scale
    held, k_head, v_head, turn = None, k, v, rotation(spec, call)
    for rows in row_groups(spec, call) if groups is None else groups:
        sequence, kv_head = rows.sequence, rows.h // spec.q_heads_per_kv
        if held != (sequence.b, kv_head):
            held = (sequence.b, kv_head)
            k_head, v_head = (sequence.keys(x, kv_head).astype(np.float64) for x in (k, v))
            k_head = turn(k_head, sequence, "kv", slice(None))
        q_rows = turn(q[rows.place].astype(np.float64), sequence, "q", rows.rows[:, 0])
        with np.errstate(all="ignore"):
            capped = q_rows @ k_head.T * scale
            if spec.softcap is not None:
                capped = spec.softcap * np.tanh(capped / spec.softcap)
            scores = np.where(rows.visible(), rows.adjusted(capped), -np.inf)
            weights, sums, lse = _softmax(scores, rows.sink)
            k_seen, v_seen = (_without_unseen(x, scores) for x in (k_head, v_head))
            kept = rows.kept()
            out = _weighted_sums(
                weights * kept if spec.dropout else weights, scores != -np.inf, v_seen
            )
        yield Block(
            rows, q_rows, k_seen, v_seen, scale, capped, scores, weights, kept, sums, lse, out
        )


def visible_pairs(spec: Spec, call: Call) -> int:
    return sum(int(np.count_nonzero(rows.visible())) for rows in row_groups(spec, call))


@dataclass(frozen=True)
class RowGroup:
    """Some valid rows of one head, with all that decides their masks and scores."""

    spec: Spec
    arrays: dict[str, Array]
    tables: dict[str, Any]
    sequence: Sequence
    heads: int
    h: int
    rows: Array
    """Counted within the sequence, as a column."""

    @property
    def place(self) -> tuple[int, int, slice]:
        first = self.sequence.q_start + int(self.rows[0, 0])
        return self.sequence.array_batch, self.h, slice(first, first + len(self.rows))

    @property
    def q_idx(self) -> Array:
        return self.rows + self.sequence.q_offset

    @property
    def sink(self) -> float:
        if not self.spec.sinks:
            return -np.inf
        return float(_in_range(self.arrays["sinks"][self.h]))

    @property
    def kv_idx(self) -> Array:
        return np.arange(self.sequence.kv_len)[None, :]

    def visible(self) -> Array:
        spec, q_idx, kv_idx = self.spec, self.q_idx, self.kv_idx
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
        if spec.block_size is not None and visible.size:
            visible &= self._listed(*spec.block_size)
        return visible

    def kept(self) -> Array | float:
        if not (chance := self.spec.dropout):
            return 1.0
        draws = np.ones((1, 1), np.uint32)
        for word in (self.arrays["seed"], self.sequence.b, self.h, self.rows, self.kv_idx):
            draws = draws + np.atleast_2d(word).astype(np.uint32) * np.uint32(0x9E3779B9)
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
                draws = (draws ^ draws >> shift) * np.uint32(factor)
        return np.where(draws / 2**32 >= chance, 1 / (1 - chance), 0)

    def biased(self, scores: Array) -> Array:
        return scores + self._part("bias") if "bias" in self.arrays else scores

    def adjusted(self, scores: Array) -> Array:
        scores = self.biased(scores)
        if self.spec.score_mod is not None and scores.size:
            scores = self._call(self.spec.score_mod, scores).astype(np.float64)
        return scores

    def indices_into(self, shape: tuple[int, ...]) -> tuple[Array, ...]:
        """Where each pair lies in a mask or bias of this shape, which has all four axes."""
        indices: tuple[Any, ...] = (self.sequence.b, self.h, self.rows, self.kv_idx)
        return tuple(map(np.minimum, indices, np.subtract(shape, 1)))

    def arguments(self, *score: Array) -> list[Any]:
        """What the user's functions are called with."""
        return list(map(as_numbers, (*score, self.sequence.b, self.h, self.q_idx, self.kv_idx)))

    def _listed(self, block_rows: int, block_keys: int) -> Array:
        lists, sequence = self.arrays["key_blocks"], self.sequence
        lists = lists[min(sequence.array_batch, len(lists) - 1)]
        lists = lists[self.h * len(lists) // self.heads]
        numbers = np.minimum((sequence.q_start + self.rows[:, 0]) // block_rows, len(lists) - 1)
        blocks = self.kv_idx[0] // block_keys
        seen = {n: np.isin(blocks, lists[n]) for n in set(numbers)}
        return np.stack([seen[n] for n in numbers])

    def _part(self, name: str) -> Array:
        array = self.arrays[name]
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        return _in_range(array[self.indices_into(array.shape)])

    def _call(self, function: Callable[..., Any], *score: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*self.arguments(*score), **self.tables))


def row_groups(spec: Spec, call: Call) -> Iterator[RowGroup]:
    arrays = side_arrays(call)
    tables = {name: as_table(own_values(view)) for name, view in call.inputs.items()}
    for sequence in sequences(call, arrays):
        step = max(_BLOCK_SCORES // max(sequence.kv_len, 1), 1)
        for h, first in product(range(call.heads), range(0, sequence.q_len, step)):
            rows = np.arange(first, min(first + step, sequence.q_len))[:, None]
            yield RowGroup(spec, arrays, tables, sequence, call.heads, h, rows)


def rotation(
    spec: Spec, call: Call, adjust: Callable[[Array], Array] = np.asarray
) -> Callable[[Array, Sequence, str, Any], Array]:
    """A function that turns some rows of a sequence's "q" or "kv", as the spec's Rope says.

    `adjust` changes the complex numbers by which it does so.
    """
    rope, arrays = spec.rope, side_arrays(call)
    if rope is None:
        return lambda x, *place: x
    used = [s.positions(side) for s in sequences(call, arrays) if s.q_len for side in ("q", "kv")]
    reach = max((int(positions.max(initial=0)) for positions in used), default=0)
    frequencies = rope.inv_freq(spec.head_dim, length=reach + 1)

    def turn(x: Array, sequence: Sequence, side: str, rows: Any) -> Array:
        if side == "kv" and rope.rotate == "q":
            return x
        positions = sequence.positions(side)[rows]
        if "rope_cos" in arrays:
            cos, sin = (
                arrays[name].take(positions, axis=0, mode="clip").astype(np.float64)
                for name in ("rope_cos", "rope_sin")
            )
            return rotated(rope, x, adjust(cos + 1j * sin))
        turns = magnitude(rope) * np.exp(1j * np.outer(positions, frequencies))
        return rotated(rope, x, adjust(turns))

    return turn


def rotated(rope: Rope, x: Array, turns: Array) -> Array:
    """Each pair of columns of `x` is a complex number, to be multiplied by its entry of `turns`."""
    pairs = np.arange(turns.shape[-1])
    first, second = (
        (pairs, pairs + pairs.size) if rope.style == "half" else (2 * pairs, 2 * pairs + 1)
    )
    first, second = first + rope.dim_offset, second + rope.dim_offset
    with np.errstate(all="ignore"):
        turned = (x[..., first] + 1j * x[..., second]) * turns
    x = x.astype(np.float64)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def _in_range(values: Array) -> Array:
    """Floats beyond those of kernels are infinite."""
    if values.dtype == bool:
        return values
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return np.where(np.isinf(single), single, values.astype(np.float64))


def _softmax(scores: Array, sink: float) -> tuple[Array, Array, Array]:
    top = scores.max(axis=1, keepdims=True, initial=sink)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    sums = weights.sum(axis=1, keepdims=True) + np.exp(sink - top)
    weights /= np.where(sums == 0, 1, sums)
    return weights, sums, (top + np.log(sums))[:, 0]


def _without_unseen(array: Array, scores: Array) -> Array:
    """Zeros for the keys that none of these rows sees, if any of them is not finite."""
    if np.isfinite(array).all():
        return array
    return np.where((scores != -np.inf).any(axis=0)[:, None], array, 0)


def _weighted_sums(weights: Array, visible: Array, v: Array) -> Array:
    """A value that is not finite reaches the rows that see it, and no others."""
    is_finite = np.isfinite(v).all(axis=1)
    if is_finite.all():
        return np.asarray(weights @ v)
    out: Array = weights[:, is_finite] @ v[is_finite]
    for key in np.flatnonzero(~is_finite):
        out[visible[:, key]] += weights[visible[:, key], key, None] * v[key]
    return out
