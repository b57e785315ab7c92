"""How the time of a sparse mask grows with the length, in WGSL."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import attngen as ag
from attngen import variants
from attngen.runtime import open_device
from benchmarks.compare import Result, compare, flops_of
from benchmarks.wgsl_prefill import check

DIM, REPEATS = 16, 3


def window_with_a_table() -> Iterator[Result]:
    """One call at ten times the length, against ten times the time of a short call."""
    rng, timers = np.random.default_rng(0), []
    for length in (10_000, 100_000, 1_000_000):
        arrays, ids = (
            rng.standard_normal((3, 1, length, 1, DIM), np.float32),
            np.arange(length) // 500,
        )
        options: dict[str, Any] = dict(window=(16, 0), mask_mod=variants.documents())
        q, k, v, out, table = (
            ag.to_device(x, target="wgsl") for x in (*arrays, arrays[0], ids.astype(np.int32))
        )
        inputs = {"document_ids": table}
        call = partial(ag.attention, q, k, v, layout="bshd", out=out, inputs=inputs, **options)
        check(
            call().numpy()[:, :4096], *arrays[:, :, :4096], inputs={"document_ids": ids}, **options
        )
        timers.append(partial(open_device("wgsl").seconds, call, REPEATS))
        if len(timers) > 1:
            flops, short = flops_of(17 * length, DIM), timers[-2]
            yield compare(f"{length:,}", flops, timers[-1], lambda short=short: 10 * short())
