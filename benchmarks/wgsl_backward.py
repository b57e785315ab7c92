"""The WGSL backward pass against the forward pass of the same call. Both count the same work."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import attngen as ag
from attngen.runtime import open_device
from benchmarks.compare import Result, compare
from benchmarks.wgsl_prefill import DTYPES, SHAPES, attngen_timer, flops, inputs, name

REPEATS = 3


def against_forward() -> Iterator[Result]:
    for dtype, shape in product(DTYPES, (SHAPES[0], SHAPES[2], SHAPES[3])):
        arrays, options = inputs(shape, dtype), dict(layout="bshd", causal=shape[-1])
        q, k, v = (ag.to_device(x, target="wgsl") for x in arrays)
        state = ag.attention_state(q, k, v, **options)
        call = partial(ag.attention_backward, q, k, v, state, q, **options)
        check_gradient(call().q.numpy(), *arrays, **options)
        backward = partial(open_device("wgsl").seconds, call, REPEATS)
        forward = attngen_timer(arrays, causal=shape[-1])
        yield compare(name(shape, dtype), flops(shape), backward, forward)


def check_gradient(grad_q: Any, q: Any, k: Any, v: Any, **options: Any) -> None:
    """Compare the first head's last rows with the oracle."""
    rows, head = np.s_[:1, -64:, :1], np.s_[:1, :, :1]
    wanted = ag.reference_backward(q[rows], k[head], v[head], q[rows], q_offset="end", **options).q
    error = np.linalg.norm(grad_q[rows] - wanted) / np.linalg.norm(wanted)
    if not error < (1e-4 if q.dtype == np.float32 else 0.01):
        raise SystemExit(f"A side is wrong, so it is not timed: relative error {error:.2g}.")
