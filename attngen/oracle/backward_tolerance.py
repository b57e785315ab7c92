"""How far correct gradients may be from the oracle's. docs/training.md explains the terms."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.calls.backward import BackwardCall
from attngen.oracle import backward as oracle
from attngen.oracle.attention import RowGroup, rotation
from attngen.oracle.tolerance import ROUNDOFF, TINIEST, block_bounds, largest_share
from attngen.spec import value_dim

_SINGLE = ROUNDOFF["float32"]
# A root sum of squares is a typical size, and a sum of few terms may be this many times that.
_SPREAD = 2


@dataclass(frozen=True)
class ExpectedGradients:
    """The oracle's gradients, and for each element the error that is allowed."""

    gradients: dict[str, Array]
    bounds: dict[str, Array]

    def shares_used(self, found: Mapping[str, Array]) -> dict[str, float]:
        """Each one's largest error as a share of its bound. Above 1 fails."""
        return {x: largest_share(found[x], self.gradients[x], self.bounds[x]) for x in self.bounds}


class GradientSpotCheck:
    """For a call too large for the oracle, whose upstream gradients are 0 outside of `groups`."""

    def __init__(self, backward: BackwardCall, groups: Iterable[RowGroup]) -> None:
        self._expected = {}
        for name, sums in _sums(backward, groups).items():
            reached = np.unique(np.concatenate([np.flatnonzero(x) for x in sums]))
            parts = [x.ravel()[reached] for x in sums]
            self._expected[name] = reached, parts[0], _bound(backward.dtypes[name], *parts)

    @property
    def expects_nan(self) -> bool:
        return any(np.isnan(gradient).any() for _, gradient, _ in self._expected.values())

    def passes(self, found: Mapping[str, Array]) -> bool:
        """Every element that those rows do not reach must be 0."""
        for name, (reached, gradient, bound) in self._expected.items():
            part = found[name].ravel()[reached]
            strays = np.count_nonzero(found[name] != 0) - np.count_nonzero(part != 0)
            if strays or largest_share(part, gradient, bound) > 1:
                return False
        return True


def expect_gradients(backward: BackwardCall) -> ExpectedGradients:
    """For random inputs, whose errors partly cancel, and a state within the forward tolerance."""
    sums = _sums(backward)
    return ExpectedGradients(
        {name: parts[0] for name, parts in sums.items()},
        {name: _bound(backward.dtypes[name], *parts) for name, parts in sums.items()},
    )


def _sums(
    backward: BackwardCall, groups: Iterable[RowGroup] | None = None
) -> dict[str, tuple[Array, ...]]:
    """Each gradient, its errors that may all point one way, and the squares of its others."""
    exact = oracle.Totals(backward)
    aligned, scattered = (oracle.Totals(backward, _turning_errors(backward, n)) for n in (1, 2))
    for step in oracle.steps(backward, groups):
        slope, lookups = oracle.score_slopes(backward, step.block)
        exact.add(step.block, oracle.shares_of(step, slope, lookups))
        errors = _errors(backward, step, slope, lookups)
        for totals, shares in zip((aligned, scattered), errors, strict=True):
            totals.add(step.block, shares)
    return {x: (exact.arrays[x], aligned.arrays[x], scattered.arrays[x]) for x in exact.arrays}


def _bound(given: str, gradient: Array, aligned: Array, scattered: Array) -> Array:
    dtype = given if given in ROUNDOFF else "float32"
    bound = aligned + _SPREAD * np.sqrt(scattered)
    stored = 2 * ROUNDOFF[dtype] * np.abs(gradient) + TINIEST[dtype]
    # What no visible pair reaches must be exactly zero.
    return np.where(bound > 0, bound + stored, 0)


def _errors(
    backward: BackwardCall, step: oracle.Step, slope: Array, lookups: list[oracle.Lookup]
) -> tuple[oracle.Shares, oracle.Shares]:
    """A block's shares of the aligned errors, and of the squares of the scattered ones."""
    spec, block = backward.spec, step.block
    weights, grad_scores = block.weights, np.abs(step.grad_scores)
    q, k, grad_out = np.abs(step.q), np.abs(block.k), np.abs(step.grad_out)
    out_bound, lse_bound = block_bounds(spec, block, tight=True)
    # A weight is off by this share of itself, since its score and its row's lse each are.
    drift = 2 * lse_bound[:, None]
    roundings = _SINGLE * (4 + value_dim(spec) ** 0.5)
    delta_error = np.sqrt((grad_out**2 * out_bound**2).sum(axis=1, keepdims=True))
    delta_error += (
        roundings * ((grad_out * np.abs(block.out)).sum(axis=1) + abs(step.delta))[:, None]
    )
    # The products' operands may be rounded to the arrays' type, and exp may give 0 for very little.
    rounding = 2 * ROUNDOFF[spec.dtype]
    weight_error = (drift + rounding) * weights + TINIEST[spec.dtype] * (block.scores != -np.inf)
    score_error = weight_error * np.abs(step.grad_weights - step.delta[:, None])
    score_error += weights * (delta_error + roundings * block.kept * (grad_out @ np.abs(block.v).T))

    nearby = [oracle.score_slopes(backward, block, sign * drift) for sign in (-1, 1)]

    def error_along(own: Array, others: list[Array]) -> Array:
        """Near a corner of the function, either side's slope is right."""
        bend = np.nan_to_num(np.abs(np.subtract(others, own)), posinf=0).max(axis=0)
        return np.asarray(score_error * np.abs(own) + grad_scores * bend)

    dot_error = error_along(slope, [other for other, _ in nearby])
    # A device may flush a pair's gradient to 0, if that is subnormal in float32.
    dot_error += TINIEST["float32"] * (grad_scores != 0)
    # Long float32 sums round at the size of what they hold so far.
    summing = _SINGLE * (8 + 2 * np.sqrt(max(*weights.shape, 1)))
    grad_dots = summing * grad_scores * np.abs(slope)
    sink_error = step.sink_weights * (drift[:, 0] * np.abs(step.delta) + delta_error[:, 0])
    aligned = oracle.Shares(
        q=grad_dots @ k
        + drift * np.abs((step.grad_scores * slope) @ block.k)
        + delta_error * np.abs((weights * slope) @ block.k),
        k=grad_dots.T @ q,
        v=summing * (weights * block.kept).T @ grad_out,
        sink=summing * float(step.sink_weights @ np.abs(step.delta)),
        lookups=[(name, places, summing * grad_scores * np.abs(x)) for name, places, x in lookups],
    )
    scattered = oracle.Shares(
        q=dot_error**2 @ k**2,
        k=dot_error.T**2 @ q**2,
        v=(weight_error * block.kept).T ** 2 @ grad_out**2,
        sink=float((sink_error**2).sum()),
        lookups=[
            (name, places, error_along(x, [others[n][2] for _, others in nearby]) ** 2)
            for n, (name, places, x) in enumerate(lookups)
        ]
        + [_by_row(step, lookup, drift, delta_error) for lookup in lookups],
    )
    return aligned, scattered


def _by_row(
    step: oracle.Step, lookup: oracle.Lookup, drift: Array, delta_error: Array
) -> oracle.Lookup:
    """A row's errors of lse and delta move all its pairs one way. These are the rows' squares."""
    name, places, slope = lookup
    rows = len(places)
    keys, joined = np.unique(places * rows + np.arange(rows)[:, None], return_inverse=True)
    moved = sum(
        np.abs(np.bincount(joined.ravel(), (x * slope).ravel()))
        for x in (drift * step.grad_scores, delta_error * step.block.weights)
    )
    return name, keys // rows, np.square(moved)


def _turning_errors(backward: BackwardCall, power: int) -> Callable[..., Array]:
    """RoPE gives each column a part of its partner's error."""

    def turning(sign: complex) -> Callable[..., Array]:
        def sizes(turns: Array) -> Any:
            return np.abs(turns.real) ** power + sign * np.abs(turns.imag) ** power

        return rotation(backward.spec, backward.call, sizes)

    left, right = turning(1j), turning(-1j)
    return lambda *arguments: np.maximum(left(*arguments), right(*arguments))
