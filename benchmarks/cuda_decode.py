"""One query against a long cache on CUDA, and the host's time for a call."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attngen as ag
from benchmarks.compare import Result, Timer, compare
from benchmarks.cuda_timing import normal, timer

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
SHAPES = ((1, 8192), (1, 131072), (16, 8192), (64, 4096))
KEY_BYTES = 2 * KV_HEADS * DIM * 2


def against_cudnn(*, dirty: bool = True) -> Iterator[Result]:
    for batch, keys in SHAPES:
        q, k, v = inputs(batch, keys)
        ours = partial(ag.attention, q, k, v)
        peer = partial(scaled_dot_product_attention, q, k, v, enable_gqa=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for side in (ours, peer):
                check(side(), q, k, v)
            timers = (timer(side, dirty=dirty) for side in (ours, peer))
            result = compare(f"{batch} × {keys:,}", batch * keys * KEY_BYTES, *timers)
        yield result


def against_cudnn_on_a_clean_cache() -> Iterator[Result]:
    return against_cudnn(dirty=False)


def with_pages() -> Iterator[Result]:
    """Pages of 16 in random order, with lengths on the device, against the contiguous cache."""
    for batch, keys in SHAPES:
        q, k, v = inputs(batch, keys)
        pools, options = paged(k, v)
        ours = partial(ag.attention, q, *pools, **options)
        check(ours(), q, k, v)
        plain = timer(partial(ag.attention, q, k, v))
        yield compare(f"{batch} × {keys:,}", batch * keys * KEY_BYTES, timer(ours), plain)


def options() -> Iterator[Result]:
    """Calls that each need 131,072 keys read, against 16 x 8,192 with one query."""
    q, k, v = inputs(16, 8192)
    plain, long = timer(partial(ag.attention, q, k, v)), inputs(16, 131072)
    uneven = torch.tensor([131072 - 15 * 128] + [128] * 15, dtype=torch.int32, device="cuda")
    cases: dict[str, tuple[Any, dict[str, Any]]] = {
        "4 queries": ((normal(16, HEADS, 4, DIM), k, v), {"causal": True}),
        "16 queries": ((normal(16, HEADS, 16, DIM), k, v), {"causal": True}),
        "1,024 sequences of 128": (inputs(1024, 128), {}),
        "RoPE on q and k": ((q, k, v), {"rope": ag.Rope(style="half")}),
        "window of 8,192 in 131,072": (long, {"window": (8191, 0)}),
        "one long sequence among 15 short": (long, {"kv_lens": uneven}),
    }
    for name, (arrays, keywords) in cases.items():
        ours = partial(ag.attention, *arrays, **keywords)
        check(ours(), *arrays, **{n: x[:1] if n == "kv_lens" else x for n, x in keywords.items()})
        yield compare(name, 131072 * KEY_BYTES, timer(ours), plain)


def host_time() -> Iterator[Result]:
    """Wall time to queue a call, with the device kept from catching up or filling its queue."""
    q, k, v = inputs(1, 1024)
    prefill, (pools, table) = normal(1, HEADS, 1024, DIM), paged(k, v)
    spec = ag.Spec(head_dim=DIM, dtype="bfloat16", q_heads_per_kv=HEADS // KV_HEADS, causal=True)
    rope, alibi = ag.Rope(style="half", rotate="q"), ag.variants.alibi(HEADS)
    kernel = ag.compile(spec)
    paged_kernel = ag.compile(ag.Spec(**vars(spec) | dict(rope=rope, takes=tuple(table))))
    new = [normal(1, KV_HEADS, 1, DIM) for _ in "kv"]
    room = table | {"kv_lens": table["kv_lens"] - 1}
    calls = {
        "compiled, decode": partial(kernel, q, k, v),
        "compiled, paged decode with RoPE": partial(paged_kernel, q, *pools, **table),
        "compiled, prefill": partial(kernel, prefill, k, v),
        "attention(), decode": partial(ag.attention, q, k, v, causal=True),
        "attention(), paged decode with RoPE": partial(ag.attention, q, *pools, rope=rope, **table),
        "attention(), prefill with a score_mod": partial(
            ag.attention, prefill, k, v, score_mod=alibi
        ),
        "append_kv, paged with RoPE": partial(ag.append_kv, *pools, *new, rope=rope, **room),
    }
    peer = host_timer(partial(scaled_dot_product_attention, q, k, v, enable_gqa=True))
    for name, call in calls.items():
        yield compare(name, 0, host_timer(call), peer)


def host_timer(call: Callable[[], object], calls: int = 200) -> Timer:
    def measure() -> float:
        call()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    return measure


def growing_timer(
    function: Callable[..., object], arrays_at: Callable[[int], Any], calls: int = 200
) -> Timer:
    """Like `host_timer`, but each call has a length that no earlier one had."""
    lengths = itertools.count(1000)

    def measure() -> float:
        arrays = [arrays_at(next(lengths)) for _ in range(calls + 1)]
        return host_timer(lambda: function(*arrays.pop()), calls)()

    return measure


def inputs(batch: int, keys: int) -> list[torch.Tensor]:
    return [normal(batch, HEADS, 1, DIM), *(normal(batch, KV_HEADS, keys, DIM) for _ in "kv")]


def paged(*caches: torch.Tensor, page: int = PAGE) -> tuple[list[torch.Tensor], dict[str, Any]]:
    batch, _, keys, _ = caches[0].shape
    table = torch.randperm(batch * keys // page, device="cuda")
    pools = [
        x.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1)[table.argsort()].contiguous()
        for x in caches
    ]
    lens = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    return pools, {"page_table": table.int().view(batch, -1), "kv_lens": lens}


def check(
    out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> None:
    """Compare the first sequence's last head with the oracle."""
    last = np.s_[:1, -1:]
    wanted = ag.reference(q[last], k[last], v[last], **options)
    error = np.linalg.norm(out[last].double().cpu().numpy() - wanted) / np.linalg.norm(wanted)
    if not error < 0.01:
        raise SystemExit(f"A side is wrong, so it is not timed: relative error {error:.2g}.")
