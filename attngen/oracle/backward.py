"""The gradients of attention in float64 numpy, a block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.base.arrays import Array, own_values
from attngen.calls.backward import BackwardCall
from attngen.oracle.attention import Block, RowGroup, as_bhsd, blocks, rotation
from attngen.oracle.slopes import slopes_of
from attngen.spec.operands import user_table_name

# An array's name, the flat place in it that each pair reads, and a number for each pair.
Lookup = tuple[str, Array, Array]


@dataclass(frozen=True)
class Step:
    """The backward pass of one block, as far as its scores. All is zero where a pair is hidden."""

    block: Block
    q: Array
    grad_out: Array
    grad_weights: Array
    delta: Array
    """Each row's mean of `grad_weights` under its weights, less the gradient of its lse."""
    grad_scores: Array
    sink_weights: Array


@dataclass(frozen=True)
class Shares:
    """What one block adds to each gradient. Those of q and k are still rotated."""

    q: Array
    k: Array
    v: Array
    sink: float
    lookups: list[Lookup]


def solve(backward: BackwardCall) -> dict[str, Array]:
    """The gradient of each array, by a manifest's name for the array."""
    totals = Totals(backward)
    for step in steps(backward):
        totals.add(step.block, shares_of(step, *score_slopes(backward, step.block)))
    return totals.arrays


def steps(backward: BackwardCall, groups: Iterable[RowGroup] | None = None) -> Iterator[Step]:
    """Those of `groups`, or else of the whole call."""
    spec, call = backward.spec, backward.call
    upstream = {x: own_values(view).astype(np.float64) for x, view in backward.upstream.items()}
    grad_lse = upstream.get("grad_lse", np.zeros(call.lse_shape))
    for block in blocks(spec, call, groups):
        visible = block.scores != -np.inf
        sees = visible.any(axis=1, keepdims=True)
        grad_out = np.where(sees, as_bhsd(upstream["grad_out"], call.layout)[block.place], 0)
        is_empty = block.lse == -np.inf
        through_lse = grad_lse.reshape(-1, call.heads, call.q_len)[block.place]
        with np.errstate(all="ignore"):
            grad_weights = np.where(visible, block.kept * (grad_out @ block.v.T), 0)
            delta = np.where(is_empty, 0, (block.weights * grad_weights).sum(axis=1) - through_lse)
            grad_scores = np.where(visible, block.weights * (grad_weights - delta[:, None]), 0)
            sink_weights = np.where(is_empty, 0, np.exp(block.rows.sink - block.lse))
        q = np.where(sees, block.q, 0)
        yield Step(block, q, grad_out, grad_weights, delta, grad_scores, sink_weights)


def score_slopes(
    backward: BackwardCall, block: Block, shift: Any = 0
) -> tuple[Array, list[Lookup]]:
    """Each score's slope along its dot product, and along each element that it looks up.

    `shift` moves the scores, as they are before the bias and score_mod.
    """
    spec, rows, shapes = backward.spec, block.rows, backward.shapes
    capped, lookups = block.capped + shift, []
    slope: Any = 1.0
    if spec.score_mod is not None and capped.size:
        wanted = {x: shapes[name] for x in rows.tables if (name := user_table_name(x)) in shapes}
        arguments = rows.arguments(rows.biased(capped))
        slope, found = slopes_of(spec.score_mod, arguments, rows.tables, wanted)
        lookups = [(user_table_name(name), places, x) for name, places, x in found]
    if "bias" in shapes:
        shape = (1,) * (4 - len(shapes["bias"])) + shapes["bias"]
        lookups.append(("bias", np.ravel_multi_index(rows.indices_into(shape), shape), slope))
    if spec.softcap is not None:
        slope = slope * (1 - (capped / spec.softcap) ** 2)
    # A key that a huge negative score has switched off counts as hidden.
    weighed = block.weights != 0
    return np.where(weighed, slope * block.scale, 0), [
        (name, np.broadcast_to(places, weighed.shape), np.where(weighed, x, 0))
        for name, places, x in lookups
    ]


def shares_of(step: Step, slope: Array, lookups: list[Lookup]) -> Shares:
    with np.errstate(all="ignore"):
        grad_dots = step.grad_scores * slope
        return Shares(
            q=grad_dots @ step.block.k,
            k=grad_dots.T @ step.q,
            v=(step.block.weights * step.block.kept).T @ step.grad_out,
            sink=-float(step.sink_weights @ step.delta),
            lookups=[(name, places, step.grad_scores * x) for name, places, x in lookups],
        )


class Totals:
    """Adds blocks' shares up. `turn_back` undoes RoPE, by default as a gradient needs."""

    def __init__(
        self, backward: BackwardCall, turn_back: Callable[..., Array] | None = None
    ) -> None:
        self._spec, self._layout = backward.spec, backward.call.layout
        self._turn_back = turn_back or rotation(backward.spec, backward.call, np.conj)
        self.arrays = {name: np.zeros(shape) for name, shape in backward.shapes.items()}

    def add(self, block: Block, shares: Shares) -> None:
        rows, sequence = block.rows, block.rows.sequence
        q, k, v = (as_bhsd(self.arrays[name], self._layout) for name in "qkv")
        kv_head = rows.h // self._spec.q_heads_per_kv
        q[block.place] += self._turn_back(shares.q, sequence, "q", rows.rows[:, 0])
        sequence.keys(k, kv_head)[:] += self._turn_back(shares.k, sequence, "kv", slice(None))
        sequence.keys(v, kv_head)[:] += shares.v
        if "sinks" in self.arrays:
            self.arrays["sinks"][rows.h] += shares.sink
        for name, places, values in shares.lookups:
            np.add.at(self.arrays[name].reshape(-1), places, values)
