"""Correct kernel arithmetic in numpy, to tell a gap in the tolerance from a fault in a kernel.

It rounds where a kernel has to: in the rotation, the scores and sums, the weights and the output.
"""

from unittest import mock

import numpy as np

from attngen.base import dtypes
from attngen.oracle import attention as oracle
from attngen.oracle.attention import rotated


def rotated_in_float32(rope, x, turns):
    return rotated(rope, x.astype(np.float32), turns.astype(np.complex64))


def exp(x):
    """As GPUs compute it."""
    return np.exp2(x * np.float32(np.log2(np.e)))


@mock.patch.object(oracle, "rotated", rotated_in_float32)
@np.errstate(all="ignore")
def simulate(spec, call):
    """The output and the log-sum-exp."""

    def stored(x):
        return x.astype(np.float32).astype(dtypes.numpy_dtype(spec.dtype)).astype(np.float32)

    out, lse = np.zeros(call.out_shape), np.full(call.lse_shape, -np.inf)
    groups = list(oracle.row_groups(spec, call))
    for rows, block in zip(groups, oracle.blocks(spec, call, groups), strict=True):
        scores = stored(block.q) @ stored(block.k).T * np.float32(block.scale)
        if spec.softcap:
            scores = spec.softcap * np.tanh(scores / spec.softcap)
        scores = np.where(rows.visible(), rows.adjusted(scores), -np.inf).astype(np.float32)
        key_top = scores.max(axis=1, keepdims=True, initial=-np.inf)
        weights = np.where(scores == -np.inf, 0, exp(scores - key_top))
        top = np.nan_to_num(np.maximum(key_top, rows.sink), neginf=0)
        factor = exp(key_top - top)
        sums = weights.sum(axis=1, keepdims=True) * factor + exp(rows.sink - top)
        values = stored(weights) @ stored(block.v) * np.where(sums > 0, factor / sums, 0)
        oracle.as_bhsd(out, call.layout)[block.place] = stored(values)
        lse.reshape(-1, call.heads, call.q_len)[block.place] = (top + np.log(sums))[:, 0]
    return out, lse
