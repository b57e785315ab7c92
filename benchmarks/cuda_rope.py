"""Fused RoPE on CUDA, against a rotation compiled by PyTorch and then cuDNN."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attngen as ag
from benchmarks.compare import Result, compare, dense_pairs, flops_of
from benchmarks.cuda_timing import check, normal, timer

HEADS, KV_HEADS, DIM = 32, 8, 128
ROPE = ag.Rope(style="half", base=500_000)


@torch.compile(dynamic=False)
def rotate_both(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> list[torch.Tensor]:
    return [
        x * cos + torch.cat([-x[..., DIM // 2 :], x[..., : DIM // 2]], -1) * sin for x in (q, k)
    ]


def rotate_then_attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *tables: torch.Tensor
) -> torch.Tensor:
    q, k = rotate_both(q, k, *tables)
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def against_compiled_rope() -> Iterator[Result]:
    for batch, length in ((16, 1024), (4, 4096)):
        q, k, v = (normal(batch, heads, length, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
        tables = [torch.from_numpy(x).repeat(1, 2).to(q) for x in ROPE.tables(length, DIM)]
        ours = partial(ag.attention, q, k, v, causal=True, rope=ROPE)
        peer = partial(rotate_then_attend, q, k, v, *tables)
        flops = flops_of(dense_pairs(batch, HEADS, length, True), DIM)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for side in (ours, peer):
                check(side(), q, k, v, causal=True, rope=ROPE)
            result = compare(f"{batch} × {length:,}", flops, timer(ours), timer(peer))
        yield result
