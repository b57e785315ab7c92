"""How the time of a sparse mask grows with the length, in WGSL."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import attngen as ag
from attngen import variants
from attngen.runtime import open_device
from benchmarks.compare import Result, Timer, compare, flops_of
from benchmarks.wgsl_backward import check_gradient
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


def without_a_window() -> Iterator[Result]:
    """One call of a million tokens, against a tenth of them at the same time for each pair."""
    tables = [_document_ids(length) for length in (102_400, 1_024_000)]
    few, many = (int((x * (x + 1)).sum()) for x in map(np.bincount, tables))
    timers = zip(*map(_documents, tables), strict=True)
    for name, (short, long) in zip(("causal documents", "their gradients"), timers, strict=True):
        yield compare(name, 0, long, lambda short=short: many / few * short())


def _document_ids(length: int) -> Any:
    lengths = np.random.default_rng(0).lognormal(np.log(500), 0.9, length // 100).clip(1, 8192)
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths.astype(int))[:length]


def _documents(ids: Any) -> Iterator[Timer]:
    """Those of the forward call and of its gradients."""
    rng, length = np.random.default_rng(0), len(ids)
    arrays = [rng.standard_normal((1, length, 4, 64), np.float32).astype(np.float16) for _ in "qkv"]
    q, k, v, table = (ag.to_device(x, target="wgsl") for x in (*arrays, ids))
    mask: dict[str, Any] = dict(causal=True, mask_mod=variants.documents())
    options = mask | dict(layout="bshd", inputs={"document_ids": table})
    # The last rows see no key before these.
    tail = [x[:, -8192 - 64 :] for x in arrays]
    of_tail = mask | dict(inputs={"document_ids": ids[-8192 - 64 :]})

    state = ag.attention_state(q, k, v, **options)
    forward = partial(ag.attention, q, k, v, **options)
    check(forward().numpy(), *tail, **of_tail)
    yield partial(_host_seconds, forward)
    backward = partial(ag.attention_backward, q, k, v, state, q, **options)
    check_gradient(backward().q.numpy(), *tail, layout="bshd", **of_tail)
    yield partial(_host_seconds, backward)


def _host_seconds(call: Callable[[], object]) -> float:
    """Timestamps would leave out the wait for a survey, and the host's time between slices."""
    marker, marks = ag.to_device(np.zeros(1, np.int32), target="wgsl"), []
    # The first call lets an idle GPU raise its clock.
    for _ in range(1 + REPEATS):
        call()
        marker.numpy()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))
