"""Custom masks and score functions on CUDA, against compiled FlexAttention.

FlexAttention's block mask is built beforehand and not timed. attngen's summary pass is timed.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attngen as ag
from attngen import variants
from benchmarks.compare import Result, compare, dense_pairs, flops_of
from benchmarks.cuda_timing import check, normal, timer

BATCH, HEADS, LENGTH, DIM = 2, 16, 8192, 128
DOCUMENTS = (300, 1700, 512, 2500, 90, 1000, 1290, 800)


def causal(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return q_idx >= kv_idx


def window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (q_idx >= kv_idx) & (q_idx - kv_idx < 1024)


def causal_documents(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, ids: Any) -> Any:
    return (q_idx >= kv_idx) & (ids[q_idx] == ids[kv_idx])


def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, slopes: Any) -> Any:
    return score + slopes[h] * (kv_idx - q_idx)


def cases() -> dict[str, tuple[dict[str, Any], Any, Any]]:
    """For each variant: attngen's keywords, then FlexAttention's mask_mod and score_mod."""
    ids = torch.from_numpy(np.repeat(np.arange(len(DOCUMENTS)), DOCUMENTS)).int().cuda()
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS)
    prefix_lm = variants.prefix_lm(1024)
    return {
        "causal, as a function": (dict(mask_mod=causal), causal, None),
        "window of 1,024": (dict(mask_mod=window), window, None),
        "prefix LM": (dict(mask_mod=prefix_lm), prefix_lm, None),
        "documents": (
            dict(mask_mod=causal_documents, inputs={"ids": ids}),
            lambda b, h, q_idx, kv_idx: causal_documents(b, h, q_idx, kv_idx, ids=ids),
            None,
        ),
        "ALiBi": (
            dict(causal=True, score_mod=alibi, inputs={"slopes": slopes}),
            causal,
            lambda score, b, h, q_idx, kv_idx: alibi(score, b, h, q_idx, kv_idx, slopes=slopes),
        ),
        "softcap 50": (
            dict(causal=True, softcap=50),
            causal,
            lambda score, b, h, q_idx, kv_idx: 50 * torch.tanh(score / 50),
        ),
    }


def against_flex() -> Iterator[Result]:
    q, k, v = (normal(BATCH, HEADS, LENGTH, DIM) for _ in "qkv")
    flex = torch.compile(flex_attention, dynamic=False)
    index = torch.arange(LENGTH, device="cuda")
    for name, (options, mask_mod, score_mod) in cases().items():
        block_mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH)
        ours = partial(ag.attention, q, k, v, **options)
        peer = partial(flex, q, k, v, score_mod=score_mod, block_mask=block_mask)
        for side in (ours, peer):
            check(side(), q, k, v, **options)
        pairs = BATCH * HEADS * int(mask_mod(0, 0, index[:, None], index).sum())
        yield compare(name, flops_of(pairs, DIM), timer(ours), timer(peer))


def causal_as_a_function() -> Iterator[Result]:
    q, k, v = (normal(BATCH, HEADS, LENGTH, DIM) for _ in "qkv")
    sides = [partial(ag.attention, q, k, v, **o) for o in ({"mask_mod": causal}, {"causal": True})]
    for side in sides:
        check(side(), q, k, v, causal=True)
    flops = flops_of(dense_pairs(BATCH, HEADS, LENGTH, True), DIM)
    yield compare("causal, as a function", flops, *map(timer, sides))


def window_scaling() -> Iterator[Result]:
    """One call at ten times the length, against ten times the time of a short call."""
    masks = {
        "window": window,
        "4 sink tokens and window": variants.sink_window(sink_tokens=4, left=1023),
    }
    for name, mask_mod in masks.items():
        timers = []
        for length in (163_840, 16_384):
            q, k, v = (normal(1, HEADS, length, DIM) for _ in "qkv")
            call = partial(ag.attention, q, k, v, mask_mod=mask_mod)
            check(call(), q, k, v, mask_mod=mask_mod)
            timers.append(timer(call))
        long, short = timers
        flops = flops_of(HEADS * 163_840 * 1024, DIM)
        yield compare(f"{name}, 163,840", flops, long, lambda short=short: 10 * short())
