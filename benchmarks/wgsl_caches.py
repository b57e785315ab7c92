"""WGSL decoding from each quantized cache, against float16. Both sides are timed on the device."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import attngen as ag
from attngen.oracle.caches import dequantized, quantized
from attngen.runtime import open_device
from benchmarks.compare import Result, compare
from benchmarks.wgsl_decode import DIM, HEADS, KV_HEADS, SHAPES
from benchmarks.wgsl_prefill import check

_REPEATS = 10


def against_float16() -> Iterator[Result]:
    device, rng = open_device("wgsl"), np.random.default_rng(0)
    # Random numbers for half a gigabyte take seconds, so a few thousand rows repeat.
    rows = rng.standard_normal((4099, DIM), np.float32)
    for batch, keys in SHAPES:
        q = np.resize(rows, (batch, 1, HEADS, DIM)).astype(np.float16)
        peer = partial(device.seconds, _decoding(q, rows, keys, "float16"), _REPEATS)
        for kv_dtype in ("q8_0", "q4_0", "float8_e4m3fn"):
            ours = partial(device.seconds, _decoding(q, rows, keys, kv_dtype), _REPEATS)
            nbytes = 2 * batch * keys * KV_HEADS * quantized(rows[0], kv_dtype).nbytes
            yield compare(f"{kv_dtype}, {batch} × {keys:,}", nbytes, ours, peer)


def _decoding(q: np.ndarray, rows: np.ndarray, keys: int, kv_dtype: str) -> Callable[[], object]:
    stored = quantized(rows, kv_dtype)
    k, v = (np.resize(x, (len(q), keys, KV_HEADS, x.shape[1])) for x in (stored, stored[::-1]))
    *arrays, out = (ag.to_device(x, target="wgsl") for x in (q, k, v, q))
    call = partial(ag.attention, *arrays, layout="bshd", kv_dtype=kv_dtype, out=out)
    check(call().numpy(), q, *(dequantized(x[:1, :, :1], kv_dtype) for x in (k, v)))
    return call
