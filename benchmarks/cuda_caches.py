"""8-bit and latent caches on CUDA, in pages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import attngen as ag
from benchmarks.compare import Result, compare
from benchmarks.cuda_decode import DIM, HEADS, KEY_BYTES, SHAPES, inputs, paged
from benchmarks.cuda_timing import normal, timer

E4M3 = torch.float8_e4m3fn
# Heads, batch and keys.
LATENT_SHAPES = ((16, 64, 4096), (16, 1, 32768), (128, 64, 4096), (128, 8, 16384))
LATENT, VALUES, LATENT_PAGE = 576, 512, 64


def e4m3_decoding() -> Iterator[Result]:
    for batch, keys in SHAPES:
        yield _against_bfloat16(f"{batch} × {keys:,}", *inputs(batch, keys))


def e4m3_prefill() -> Iterator[Result]:
    for batch, queries, keys in ((4, 2048, 8192), (8, 64, 8192), (32, 5, 4096)):
        q, (_, k, v) = normal(batch, HEADS, queries, DIM), inputs(batch, keys)
        yield _against_bfloat16(f"{batch} × {queries:,} on {keys:,}", q, k, v, causal=True)


def _against_bfloat16(case: str, q: Any, k: Any, v: Any, **options: Any) -> Result:
    """Both sides have the same values."""
    pools, table = paged(*(x.to(E4M3).to(x.dtype) for x in (k, v)))
    narrow, scale = [(2 * x).to(E4M3) for x in pools], torch.tensor(0.5, device="cuda")
    ours = partial(ag.attention, q, *narrow, k_scale=scale, v_scale=scale, **table, **options)
    peer = partial(ag.attention, q, *pools, **table, **options)
    _require_same(ours(), peer())
    return compare(case, len(k) * k.shape[2] * KEY_BYTES // 2, timer(ours), timer(peer))


def latent_decoding() -> Iterator[Result]:
    """The peer has a contiguous cache."""
    for heads, batch, keys in LATENT_SHAPES:
        q, k = normal(batch, heads, 1, LATENT), normal(batch, keys, LATENT)
        table = torch.randperm(batch * keys // LATENT_PAGE, device="cuda")
        pool = k.view(-1, 1, LATENT_PAGE, LATENT)[table.argsort()]
        lens = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
        options = dict(v_head_dim=VALUES, page_table=table.int().view(batch, -1), kv_lens=lens)
        ours, peer = partial(ag.attention, q, pool, None, **options), partial(_products, q, k)
        _require_same(ours(), peer())
        yield compare(f"{heads} heads, {batch} × {keys:,}", k.nbytes, timer(ours), timer(peer))


def _products(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    weights = (q[:, :, 0] * LATENT**-0.5 @ k.mT).softmax(-1)
    return (weights @ k[..., :VALUES])[:, :, None]


def _require_same(ours: torch.Tensor, peer: torch.Tensor) -> None:
    if not (error := (ours.float() - peer.float()).norm() / peer.float().norm()) < 0.02:
        raise SystemExit(f"The sides differ, so they are not timed: relative error {error:.2g}.")
