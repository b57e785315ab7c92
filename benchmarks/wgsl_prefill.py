"""WGSL prefill against ONNX Runtime's WebGPU provider.

attngen is timed by timestamp queries. The provider is timed on the host, as a chain of nodes
less a chain of 1, which cancels its copies.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import attngen as ag
from attngen import variants
from attngen.dispatch.devices import place
from benchmarks.compare import Result, Timer, compare, dense_pairs, flops_of

CHAIN, SMALL_CHAIN, REPEATS = 17, 65, 7
DTYPES = ("float32", "float16")
# batch, heads, KV heads, length, head_dim, causal
SHAPES = (
    (8, 12, 12, 1024, 64, False),
    (1, 16, 16, 4096, 64, False),
    (1, 16, 16, 4096, 128, False),
    (1, 32, 8, 2048, 64, True),
    (1, 32, 8, 4096, 128, True),
)
# Such a shape, and how many of its last tokens are queries.
SMALL = (
    ((1, 12, 12, 197, 64, False), 197),
    ((1, 6, 6, 1500, 64, False), 1500),
    ((1, 9, 3, 512, 64, True), 512),
    ((1, 16, 8, 512, 128, True), 512),
    ((1, 4, 1, 1024, 256, True), 1024),
    ((1, 16, 16, 4096, 128, False), 32),
    ((1, 16, 16, 2048, 64, False), 1),
)


def against_onnx(arch: str | None = None, dtypes: tuple[str, ...] = DTYPES) -> Iterator[Result]:
    for dtype, shape in product(dtypes, SHAPES):
        arrays, causal = inputs(shape, dtype), shape[-1]
        peer = onnx_timer(arrays, causal, CHAIN)
        ours = attngen_timer(arrays, causal=causal, arch=arch)
        yield compare(name(shape, dtype), flops(shape), ours, peer)


def small_against_onnx() -> Iterator[Result]:
    for shape, queries in SMALL:
        (q, k, v), causal = inputs(shape, "float16"), shape[-1]
        arrays = [q[:, -queries:], k, v]
        peer = onnx_timer(arrays, causal, SMALL_CHAIN)
        case = name(shape, "float16") + f", q_len {queries}" * (queries < q.shape[1])
        yield compare(case, 0, attngen_timer(arrays, causal=causal), peer)


def portable_against_onnx() -> Iterator[Result]:
    return against_onnx("portable")


def matrix_against_onnx() -> Iterator[Result]:
    return against_onnx("dawn-matrix", ("float16",))


def score_functions() -> Iterator[Result]:
    return against_plain(
        lambda heads: {"ALiBi": {"score_mod": variants.alibi(heads)}, "softcap": {"softcap": 50}}
    )


def with_rope() -> Iterator[Result]:
    return against_plain(lambda heads: {"RoPE": {"rope": ag.Rope(style="half")}})


def against_plain(features: Callable[[int], dict[str, dict[str, Any]]]) -> Iterator[Result]:
    """Each feature against attngen's own kernel without it."""
    for dtype, shape in product(DTYPES, SHAPES):
        arrays, causal = inputs(shape, dtype), shape[-1]
        plain = attngen_timer(arrays, causal=causal)
        for label, options in features(shape[1]).items():
            ours = attngen_timer(arrays, causal=causal, **options)
            yield compare(f"{name(shape, dtype)}, {label}", flops(shape), ours, plain)


def inputs(shape: tuple[int, ...], dtype: str) -> list[Any]:
    batch, heads, kv_heads, length, dim, _ = shape
    rng = np.random.default_rng(0)
    sizes = [(batch, length, count, dim) for count in (heads, kv_heads, kv_heads)]
    return [rng.standard_normal(size, np.float32).astype(dtype) for size in sizes]


def name(shape: tuple[int, ...], dtype: str) -> str:
    batch, heads, kv_heads, length, dim, causal = shape
    return f"{dtype}, {batch} × {heads}/{kv_heads} × {length:,}, d{dim}" + " causal" * causal


def flops(shape: tuple[int, ...]) -> int:
    batch, heads, _, length, dim, causal = shape
    return flops_of(dense_pairs(batch, heads, length, bool(causal)), dim)


def attngen_timer(arrays: list[Any], **options: Any) -> Timer:
    arch = options.get("arch")
    q, k, v, out = (ag.to_device(x, target="wgsl", arch=arch) for x in (*arrays, arrays[0]))
    call = partial(ag.attention, q, k, v, layout="bshd", out=out, **options)
    check(call().numpy(), *arrays, **options)
    return partial(place(None, "wgsl", arch)[0].seconds, call, REPEATS)


def onnx_timer(arrays: list[Any], causal: bool, nodes: int) -> Timer:
    from benchmarks import onnx_webgpu  # noqa: PLC0415

    single, long = (onnx_webgpu.chain(*arrays, causal, length) for length in (1, nodes))
    check(single(), *arrays, causal=causal)
    long()

    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def measure() -> float:
        long()  # An idle GPU drops its clock.
        return (seconds(long) - seconds(single)) / (nodes - 1)

    return measure


def check(out: Any, q: Any, k: Any, v: Any, **options: Any) -> None:
    """Compare the first head's last rows with the oracle."""
    rows, head = np.s_[:1, -64:, :1], np.s_[:1, :, :1]
    wanted = ag.reference(q[rows], k[head], v[head], layout="bshd", q_offset="end", **options)
    error = np.linalg.norm(out[rows] - wanted) / np.linalg.norm(wanted)
    if not error < (1e-5 if q.dtype == np.float32 else 0.01):
        raise SystemExit(f"A side is wrong, so it is not timed: relative error {error:.2g}.")
