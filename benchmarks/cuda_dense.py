"""Plain and causal attention on CUDA, against PyTorch's back ends and FlashAttention-4."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attngen as ag
from benchmarks.compare import Result, compare, dense_pairs, flops_of
from benchmarks.cuda_timing import check, normal, timer

TOKENS, WIDTH = 16384, 2048


def against_cudnn() -> Iterator[Result]:
    return _yardstick(SDPBackend.CUDNN_ATTENTION, arch=None)


def mma_against_flash() -> Iterator[Result]:
    return _yardstick(SDPBackend.FLASH_ATTENTION, arch="sm_80")


def against_flash_4() -> Iterator[Result]:
    from flash_attn.cute import flash_attn_func  # noqa: PLC0415

    def peer(*arrays: torch.Tensor, is_causal: bool) -> torch.Tensor:
        out, _ = flash_attn_func(*(x.transpose(1, 2) for x in arrays), causal=is_causal)
        return out.transpose(1, 2)

    return _yardstick(SDPBackend.MATH, arch=None, function=peer)


def head_sizes() -> Iterator[Result]:
    for (dim, v_dim), causal in product(((72, 72), (80, 80), (96, 96), (192, 128)), (False, True)):
        yield _case(SDPBackend.CUDNN_ATTENTION, None, dim, v_dim, 16, 4096, causal)


def options() -> Iterator[Result]:
    """Each option against attngen's own bfloat16 "bhsd" kernel, on the same amount of work."""
    for dim, causal in product((64, 128), (False, True)):
        batch, heads, length = 4, WIDTH // dim, 4096
        q, k, v = (normal(batch, heads, length, dim) for _ in "qkv")
        plain = timer(partial(ag.attention, q, k, v, causal=causal))
        lens = torch.full((batch,), length, dtype=torch.int32, device="cuda")
        spare = [torch.cat([x, torch.full_like(x[:, :, :200], torch.nan)], 2) for x in (k, v)]
        variants = {
            "float16": ((q.half(), k.half(), v.half()), {}),
            '"bshd"': ([x.transpose(1, 2).contiguous() for x in (q, k, v)], {"layout": "bshd"}),
            "groups of 4": ((q, k[:, ::4].contiguous(), v[:, ::4].contiguous()), {}),
            "kv_lens": ((q, *spare), {"kv_lens": lens}),
        }
        for name, (arrays, keywords) in variants.items():
            call = partial(ag.attention, *arrays, causal=causal, **keywords)
            check(
                call().transpose(1, 2) if "layout" in keywords else call(), q, k, v, causal=causal
            )
            flops = flops_of(dense_pairs(batch, heads, length, causal), dim)
            yield compare(f"{_name(dim, dim, causal)}, {name}", flops, timer(call), plain)


def _yardstick(backend: SDPBackend, arch: str | None, **peer: Any) -> Iterator[Result]:
    for dim, causal, length in product((64, 128, 256), (False, True), (1024, 4096, 16384)):
        yield _case(backend, arch, dim, dim, WIDTH // dim, length, causal, **peer)


def _case(
    backend: SDPBackend,
    arch: str | None,
    dim: int,
    v_dim: int,
    heads: int,
    length: int,
    causal: bool,
    function: Callable[..., torch.Tensor] = scaled_dot_product_attention,
) -> Result:
    batch = TOKENS // length
    q, k, v = (normal(batch, heads, length, size) for size in (dim, dim, v_dim))
    ours = partial(ag.attention, q, k, v, causal=causal, arch=arch)
    peer = partial(function, q, k, v, is_causal=causal)
    flops = flops_of(dense_pairs(batch, heads, length, causal), dim, v_dim)
    with sdpa_kernel(backend):
        for side in (ours, peer):
            check(side(), q, k, v, causal=causal)
        return compare(f"{_name(dim, v_dim, causal)}, {length:,}", flops, timer(ours), timer(peer))


def _name(dim: int, v_dim: int, causal: bool) -> str:
    return f"d{dim}" + (f"/{v_dim}" if v_dim != dim else "") + " causal" * causal
