"""Inputs, checks and device timers for the CUDA suites."""

import statistics
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

import attngen as ag
from benchmarks.compare import Timer

_REPEATS = 7
_HEAD_START_CYCLES = 30_000_000

# Past its limit of 8 variants, Dynamo would run FlexAttention uncompiled, and 50 times slower.
torch._dynamo.config.recompile_limit = 256
torch._dynamo.config.fail_on_recompile_limit_hit = True


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


@cache
def _ballast() -> torch.Tensor:
    return torch.zeros(2**26, device="cuda")


def timer(call: Callable[[], object], *, dirty: bool = True) -> Timer:
    """L2 is flushed before each call: by writing, which leaves it `dirty`, or else by reading."""
    flush = _ballast().zero_ if dirty else _ballast().max

    def measure() -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(_REPEATS)]
        # The host queues every call while the device waits here, so none of its time is counted.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for start, end in events:
            flush()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3

    return measure


def check(
    out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: object
) -> None:
    """Compare rows from the start, middle and end of the first head with the oracle. All "bhsd"."""
    for first in (0, q.shape[2] // 2 - 8, q.shape[2] - 16):
        rows = np.s_[:1, :1, first : first + 16]
        wanted = ag.reference(q[rows], k[:1, :1], v[:1, :1], q_offset=first, **options)
        error = np.linalg.norm(out[rows].double().cpu().numpy() - wanted) / np.linalg.norm(wanted)
        if not error < 0.01:
            raise SystemExit(f"A side is wrong, so it is not timed: relative error {error:.2g}.")
