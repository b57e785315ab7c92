"""How far a correct kernel may be from the oracle. docs/accuracy.md explains each term."""

from dataclasses import dataclass, replace

import numpy as np

from attngen.base.arrays import Array
from attngen.calls.call import Call
from attngen.compiler.lowering import lower
from attngen.expr.node import walk
from attngen.oracle import attention as oracle
from attngen.spec import Spec

ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
TINIEST = {"float32": 2.0**-125, "float16": 2.0**-24, "bfloat16": 2.0**-125}
_SINGLE = ROUNDOFF["float32"]
# A disturbance is a typical size, which a row with one key may exceed: nothing averages there.
_LSE_SPREAD = 2


@dataclass(frozen=True)
class Expected:
    """The oracle's results, and for each element the error that is allowed."""

    out: Array
    out_bound: Array
    lse: Array
    lse_bound: Array

    def share_used(self, out: Array, lse: Array | None = None) -> float:
        """The largest error as a share of its bound. Above 1 fails, as does a NaN of its own."""
        share = largest_share(out, self.out, self.out_bound)
        return share if lse is None else max(share, largest_share(lse, self.lse, self.lse_bound))


def spots(spec: Spec, call: Call) -> list[oracle.RowGroup]:
    """Some of a call's first, middle and last rows."""
    groups = list(oracle.row_groups(spec, call))
    places = sorted({0, len(groups) // 2, len(groups) - 1})
    return [replace(groups[i], rows=groups[i].rows[-64:]) for i in places]


class SpotCheck:
    """For random inputs too large for the oracle."""

    def __init__(self, spec: Spec, call: Call) -> None:
        self._layout = call.layout
        self._expected = [
            (block.place, block.out, block_bounds(spec, block, tight=True)[0])
            for block in oracle.blocks(spec, call, spots(spec, call))
        ]

    @property
    def expects_nan(self) -> bool:
        return any(np.isnan(out).any() for _, out, _ in self._expected)

    def passes(self, out: Array) -> bool:
        """No element at all may be NaN."""
        rows = oracle.as_bhsd(out, self._layout)
        spots_pass = all(largest_share(rows[place], *rest) <= 1 for place, *rest in self._expected)
        return spots_pass and not np.isnan(out).any()


def expect(spec: Spec, call: Call, *, tight: bool) -> Expected:
    """`tight` suits random inputs, whose errors partly cancel; otherwise they may all add up."""
    expected = Expected(
        np.zeros(call.out_shape),
        np.zeros(call.out_shape),
        np.full(call.lse_shape, -np.inf),
        np.zeros(call.lse_shape),
    )
    for block in oracle.blocks(spec, call):
        out_bound, lse_bound = block_bounds(spec, block, tight)
        for whole, part in ((expected.out, block.out), (expected.out_bound, out_bound)):
            oracle.as_bhsd(whole, call.layout)[block.place] = part
        for whole, part in ((expected.lse, block.lse), (expected.lse_bound, lse_bound)):
            whole.reshape(-1, call.heads, call.q_len)[block.place] = part
    return expected


def block_bounds(spec: Spec, block: oracle.Block, tight: bool) -> tuple[Array, Array]:
    score = lower(spec).score
    has_tanh = score is not None and any(node.op == "tanh" for node in walk(score))
    fast_tanh = has_tanh and spec.dtype != "float32"
    visible = block.scores != -np.inf

    # A key that a huge negative bias has switched off cannot widen the bound: no rounding of its
    # score would give it any weight.
    top = block.scores.max(axis=1, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore"):
        weighed = visible & (block.scores + 2.0**-8 * np.abs(block.scores) >= top - 200)

    def largest(values: Array, keys: Array = weighed) -> Array:
        return np.asarray(np.abs(values).max(axis=1, keepdims=True, where=keys, initial=0))

    u = ROUNDOFF[spec.dtype]
    size, v_size = np.abs(block.out), np.abs(block.v)
    weights = block.weights * block.kept if spec.dropout else block.weights
    spread = weights @ v_size
    scatter = np.sqrt(weights**2 @ block.v**2)
    keys = visible.sum(axis=1, keepdims=True)
    score_size = largest(block.scale * (np.abs(block.q) @ np.abs(block.k).T), visible)
    score_size += largest(block.scores - block.capped)
    roundings = 16 + (4 + spec.head_dim**0.5) * score_size + (2 * np.sqrt(keys) if tight else keys)
    roundings = roundings + 4 * _sink_lead(block, top)
    underflow = TINIEST[spec.dtype] * (1 + visible @ v_size / np.maximum(block.sums, 1))
    disturbance = 2.0**-11 * np.maximum(largest(block.capped), largest(block.scores)) * fast_tanh
    if spec.rope is not None and spec.dtype != "float32":
        # Rotated q and k are rounded to 16 bits once more.
        products = block.scale * np.sqrt(block.q**2 @ block.k.T**2)
        disturbance += 2 * u * largest(products * _score_gain(spec, block))

    storage = u * (3 * size + 4 * scatter) if tight else 2 * u * (size + spread)
    out = storage + _SINGLE * roundings * spread + underflow + 2 * disturbance * (scatter + size)
    lse = _SINGLE * (roundings[:, 0] + 4 * np.abs(np.nan_to_num(block.lse, neginf=0)))
    return np.where(keys > 0, out, 0), lse + _LSE_SPREAD * disturbance[:, 0]


def _sink_lead(block: oracle.Block, top: Array) -> Array:
    """How far a sink is above the row's scores. The exponential of that scales the whole row."""
    with np.errstate(invalid="ignore"):
        # Beyond 100, float32 has nothing left of the row.
        return np.asarray(np.nan_to_num(block.rows.sink - top).clip(0, 100))


def _score_gain(spec: Spec, block: oracle.Block) -> Array | float:
    """How many times score_mod magnifies an error in each score, and at least 1."""
    if spec.score_mod is None:
        return 1.0
    step = 2.0**-16
    with np.errstate(all="ignore"):
        below, at, above = (block.rows.adjusted(block.capped + x) for x in (-step, 0, step))
        # The gentler side, so that a jump in the function excuses nothing.
        slopes = np.minimum(np.abs(above - at), np.abs(at - below)) / step
    return np.asarray(np.maximum(np.nan_to_num(slopes, posinf=0), 1))


def largest_share(found: Array, wanted: Array, bound: Array) -> float:
    found = found.astype(np.float64)
    with np.errstate(all="ignore"):
        shares = np.where(
            (found == wanted) | (np.isnan(found) & np.isnan(wanted)),
            0,
            np.abs(found - wanted) / bound,
        )
    return float(np.where(np.isnan(shares), np.inf, shares).max(initial=0))
