"""Attention in float64 numpy, a block of rows at a time.

It calls the user's own functions and spells out causal and window itself, so that a fault in
tracing or lowering cannot appear on both sides of a test.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.arrays import Array, narrowed, to_host
from attngen.call import Call
from attngen.expr import evaluate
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
    host = {name: to_host(view) for name, view in call.arrays.items()}
    q, k, v = (as_bhsd(host[name], call.layout) for name in "qkv")
    tables = {name: _table(narrowed(name, to_host(view))) for name, view in call.inputs.items()}
    scale = default_scale(spec) if call.scale is None else call.scale
    for b in range(call.batch):
        array_batch = 0 if "cu_seqlens_q" in host else b
        q_start, q_len = _span(host, "q", b, call.q_len)
        kv_start, kv_len = _span(host, "kv", b, call.kv_len)
        offset = call.q_offset if isinstance(call.q_offset, int) else kv_len - q_len
        if "q_offset" in host:
            offset = int(np.clip(int(host["q_offset"][b]), -MAX_LENGTH, MAX_LENGTH))
        step = max(_BLOCK_SCORES // max(kv_len, 1), 1)
        for h in range(call.heads):
            keys = (array_batch, h // spec.q_heads_per_kv, slice(kv_start, kv_start + kv_len))
            k_head, v_head = k[keys].astype(np.float64), v[keys].astype(np.float64)
            sink = float(host["sinks"][h].astype(np.float32)) if spec.sinks else -np.inf
            for first in range(0, q_len, step):
                rows = np.arange(first, min(first + step, q_len))
                place = (array_batch, h, slice(q_start + first, q_start + first + len(rows)))
                q_rows = q[place].astype(np.float64)
                with np.errstate(all="ignore"):
                    capped = q_rows @ k_head.T * scale
                    if spec.softcap is not None:
                        capped = spec.softcap * np.tanh(capped / spec.softcap)
                    scores = _final_scores(spec, host, tables, capped, b, h, rows, offset)
                    weights, sums, lse = _softmax(scores, sink)
                    out = np.where(weights.any(axis=1, keepdims=True), weights @ v_head, 0)
                yield Block(
                    place, q_rows, k_head, v_head, scale, capped, scores, weights, sums, lse, out
                )


def _span(host: dict[str, Array], side: str, b: int, total: int) -> tuple[int, int]:
    """Where sequence `b` starts, and its valid length, clamped as kernels clamp device arrays."""
    start, end = 0, total
    if (offsets := host.get(f"cu_seqlens_{side}")) is not None:
        start, end = (min(max(int(x), 0), total) for x in (offsets[b] if b else 0, offsets[b + 1]))
    lens = host.get(f"{side}_lens")
    return start, max(end - start if lens is None else min(int(lens[b]), end - start), 0)


def _final_scores(
    spec: Spec,
    host: dict[str, Array],
    tables: dict[str, Any],
    scores: Array,
    b: int,
    h: int,
    rows: Array,
    offset: int,
) -> Array:
    q_idx, kv_idx = rows[:, None] + offset, np.arange(scores.shape[1])[None, :]

    def part(name: str) -> Array:
        array = host[name].reshape((1,) * (4 - host[name].ndim) + host[name].shape)
        indices = zip((b, h, rows[:, None], kv_idx), array.shape, strict=True)
        return narrowed(name, array[tuple(np.minimum(i, size - 1) for i, size in indices)])

    def run(function: Callable[..., Any], *score: Array) -> Array:
        arguments = [np.array(x).view(_Numbers) for x in (*score, b, h, q_idx, kv_idx)]
        return np.broadcast_to(np.asarray(function(*arguments, **tables)), scores.shape)

    if scores.size == 0:
        return scores
    visible = np.ones(scores.shape, bool)
    if "bias" in host:
        bias = part("bias")
        scores, visible = scores + bias, visible & (bias != -np.inf)
    if spec.score_mod is not None:
        scores = run(spec.score_mod, scores)
    left, right = spec.window or (None, None)
    if spec.causal:
        visible &= kv_idx <= q_idx
    if left is not None:
        visible &= q_idx - kv_idx <= min(left, 2**62)
    if right is not None:
        visible &= kv_idx - q_idx <= min(right, 2**62)
    if spec.mask_mod is not None:
        visible &= run(spec.mask_mod)
    if "mask" in host:
        visible &= part("mask")
    return np.where(visible, scores, -np.inf)


def _softmax(scores: Array, sink: float) -> tuple[Array, Array, Array]:
    top = scores.max(axis=1, keepdims=True, initial=sink)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    sums = weights.sum(axis=1, keepdims=True) + np.exp(sink - top)
    weights /= np.where(sums == 0, 1, sums)
    return weights, sums, (top + np.log(sums))[:, 0]


class _Numbers(np.ndarray[Any, Any]):
    """An array whose // and % give 0 for a zero divisor, for floats as well as integers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # In-place operators must broadcast and change type as they do on symbols.
        kwargs.pop("out", None)
        plain = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in inputs]
        guarded = {np.floor_divide: evaluate.floor_divide, np.remainder: evaluate.remainder}
        result = guarded.get(ufunc, getattr(ufunc, method))(*plain, **kwargs)
        return tuple(map(_numbers, result)) if isinstance(result, tuple) else _numbers(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return _numbers(result) if function is np.where else result

    def __getitem__(self, key: Any) -> Any:
        return _numbers(super().__getitem__(key))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return _numbers(_widened(np.asarray(self).astype(dtype, *args, **kwargs)))


def _numbers(array: Any) -> Any:
    return np.asarray(array).view(_Numbers)


def _widened(array: Array) -> Array:
    return array.astype({"b": bool, "i": np.int64, "f": np.float64}.get(array.dtype.kind, array.dtype))


def _table(array: Array) -> Any:
    return _Table(_widened(array))[()]


@dataclass(frozen=True)
class _Table:
    """Indexing as kernels do it: negative indices count from the end, and the rest is clamped."""

    array: Array
    indices: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> Any:
        indices = self.indices + (key if isinstance(key, tuple) else (key,))
        if len(indices) < self.array.ndim:
            return _Table(self.array, indices)
        pairs = zip(map(np.asarray, indices), self.array.shape, strict=True)
        clamped = (np.clip(np.where(i < 0, i + size, i), 0, size - 1) for i, size in pairs)
        return _numbers(self.array[tuple(clamped)])
