"""WGSL decoding against the rate at which the device copies, counting bytes read and written.

Both sides are timed on the host over a run of calls, so attngen's host time counts.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import attngen as ag
from attngen.runtime import open_device
from benchmarks.compare import Result, Timer, compare
from benchmarks.wgsl_prefill import check

HEADS, KV_HEADS, DIM, CALLS = 32, 8, 128, 100
SHAPES = ((1, 131072), (16, 8192), (64, 4096))

_COPY = """
@group(0) @binding(0) var<storage, read> source: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> copy: array<vec4u>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
  copy[id.y * 262144u + id.x] = source[id.y * 262144u + id.x];
}
"""


def against_copy() -> Iterator[Result]:
    device, rng = open_device("wgsl"), np.random.default_rng(0)
    # Random numbers for half a gigabyte take seconds, so a few million of them repeat.
    noise = rng.standard_normal(2**22 + 1, np.float32).astype(np.float16)
    for batch, keys in SHAPES:
        q = np.resize(noise[7:], (batch, 1, HEADS, DIM))
        k, v = (np.resize(x, (batch, keys, KV_HEADS, DIM)) for x in (noise, noise[::-1]))
        *arrays, out = (ag.to_device(x, target="wgsl") for x in (q, k, v, q))
        call = partial(ag.attention, *arrays, layout="bshd", out=out)
        check(call().numpy(), q, k, v)
        # Copying K moves as many bytes as reading K and V.
        views = [device.upload(k), device.empty(k.shape, "float16")]
        copy = partial(device.run_utility, _COPY, views, (1024, k.nbytes // 2**22, 1))
        timers = (run_timer(side, out.numpy) for side in (call, copy))
        yield compare(f"{batch} × {keys:,}", 2 * k.nbytes, *timers)


def run_timer(call: Callable[[], object], wait: Callable[[], object]) -> Timer:
    def run() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        return (time.perf_counter() - start) / CALLS

    def measure() -> float:
        run()  # An idle GPU drops its clock.
        return run()

    return measure
