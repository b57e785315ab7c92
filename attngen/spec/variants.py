"""Ready-made `mask_mod` and `score_mod` functions, and ways to combine them.

Each is a few lines of numpy: copy one as the start of your own. None of the masks is causal unless
it says so; add `causal=True` where you want that.
"""

import inspect
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from attngen.base import checks
from attngen.base.errors import InputError
from attngen.expr import evaluate
from attngen.expr.trace import call_with_tables, keyword_parameters

Mod = Callable[..., Any]


def alibi(heads: int, *, max_bias: float = 8.0) -> Mod:
    """A score function: subtracts each head's slope times the distance between query and key."""
    heads, max_bias = checks.integer("heads", heads, 1), checks.finite("max_bias", max_bias)
    # Heads beyond a power of two take every other slope of the next power.
    whole = 2 ** (heads.bit_length() - 1)

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        h = evaluate.among(h, heads)
        step = h + 1 if heads == whole else np.where(h < whole, h + 1, h - whole + 0.5)
        return score - np.exp2(step * (-max_bias / whole)) * abs((kv_idx - q_idx).astype(float))

    return score_mod


def prefix_lm(prefix: int | None = None) -> Mod:
    """Causal, but every query sees the first `prefix` keys. Use it without `causal=True`.

    Without `prefix`, it reads one length for each sequence from the table `prefix_lens`.
    """
    if prefix is None:
        return lambda b, h, q_idx, kv_idx, *, prefix_lens: (
            (kv_idx <= q_idx) | (kv_idx < prefix_lens[b])
        )
    length = checks.integer("prefix", prefix, 0)
    return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < length)


def documents(*, batched: bool = False) -> Mod:
    """Tokens see their own document. The table `document_ids` is [length], or [batch, length]."""
    batched = checks.boolean("batched", batched)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, document_ids: Any) -> Any:
        ids = document_ids[b] if batched else document_ids
        return ids[q_idx] == ids[kv_idx]

    return mask_mod


def chunks(size: int) -> Mod:
    """Tokens see their own chunk of `size` positions."""
    size = checks.integer("size", size, 1)
    return lambda b, h, q_idx, kv_idx: q_idx // size == kv_idx // size


def sink_window(*, sink_tokens: int, left: int) -> Mod:
    """Causal: the first `sink_tokens` keys, and keys at most `left` before the query."""
    sink_tokens = checks.integer("sink_tokens", sink_tokens, 0)
    left = checks.integer("left", left, 0)
    return lambda b, h, q_idx, kv_idx: (
        (kv_idx <= q_idx) & ((kv_idx < sink_tokens) | (q_idx - kv_idx <= left))
    )


def dilated(*, stride: int, reach: int) -> Mod:
    """Keys a multiple of `stride` from the query, and at most `reach` positions from it."""
    stride, reach = checks.integer("stride", stride, 1), checks.integer("reach", reach, 0)
    return lambda b, h, q_idx, kv_idx: (
        (abs(q_idx - kv_idx) <= reach) & (q_idx % stride == kv_idx % stride)
    )


def neighbourhood_2d(*, height: int, width: int, radius: int) -> Mod:
    """Row-major pixels see a square of side `2 * radius + 1`, which shifts inward at the edges."""
    height, width = checks.integer("height", height, 1), checks.integer("width", width, 1)
    radius = checks.integer("radius", radius, 0)

    def near(query: Any, key: Any, size: int) -> Any:
        return abs(np.clip(query, radius, max(size - 1 - radius, radius)) - key) <= radius

    return lambda b, h, q_idx, kv_idx: (
        near(q_idx // width, kv_idx // width, height) & near(q_idx % width, kv_idx % width, width)
    )


def t5_bias(*, bidirectional: bool, buckets: int = 32, max_distance: int = 128) -> Mod:
    """A score function: adds T5's learned bias from the table `relative_bias`, [buckets, heads]."""
    bidirectional = checks.boolean("bidirectional", bidirectional)
    count = checks.integer("buckets", buckets, 4, 256) // (2 if bidirectional else 1)
    exact = count // 2
    growth = checks.integer("max_distance", max_distance, exact + 1) / exact
    # The distance at which each logarithmic bucket starts. Comparing integers with these gives the
    # same bucket on every driver, which a logarithm would not.
    steps = count - exact
    starts = tuple(math.ceil(exact * growth ** (step / steps) - 1e-9) for step in range(1, steps))

    def score_mod(
        score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, relative_bias: Any
    ) -> Any:
        distance = abs(q_idx - kv_idx) if bidirectional else np.maximum(q_idx - kv_idx, 0)
        bucket = np.minimum(distance, exact)
        for start in starts:
            bucket = bucket + (distance >= start)
        if bidirectional:
            bucket = bucket + count * (kv_idx > q_idx)
        return (
            score + relative_bias[evaluate.among(bucket, 2 * count if bidirectional else count), h]
        )

    return score_mod


def and_masks(*masks: Mod) -> Mod:
    """Shows the pairs that all of `masks` show."""
    return _combined(masks, lambda shown: reduce(operator.and_, shown, True))


def or_masks(*masks: Mod) -> Mod:
    """Shows the pairs that any of `masks` shows."""
    return _combined(masks, lambda shown: reduce(operator.or_, shown, False))


def not_mask(mask: Mod) -> Mod:
    """Shows the pairs that `mask` hides."""
    return _combined((mask,), lambda shown: np.logical_not(shown[0]))


def erf(x: Any) -> Any:
    """The error function, which numpy lacks, for use in mask and score functions."""
    return evaluate.erf(x)


def _combined(masks: tuple[Mod, ...], join: Callable[[list[Any]], Any]) -> Mod:
    for mask in masks:
        if not callable(mask):
            raise InputError(f"Each mask must be a function; found {checks.shown(mask)}.")

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any, **tables: Any) -> Any:
        return join([call_with_tables(mask, (b, h, q_idx, kv_idx), tables) for mask in masks])

    # The combination asks for every table that one of its parts does.
    asked = [p for mask in masks for p in keyword_parameters(mask)]
    tables = {p.name: p for p in sorted(asked, key=lambda p: p.default is p.empty)}
    indices = list(inspect.signature(mask_mod).parameters.values())[:4]
    mask_mod.__signature__ = inspect.Signature([*indices, *tables.values()])  # type: ignore[attr-defined]
    return mask_mod
