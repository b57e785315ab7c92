"""8-bit and latent caches on CUDA, in pages."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import attngen as ag
from benchmarks.compare import Result, Timer, compare, fastest
from benchmarks.cuda_decode import DIM, HEADS, KEY_BYTES, SHAPES, check, inputs, paged
from benchmarks.cuda_serving import serving_batches
from benchmarks.cuda_timing import normal, timer

E4M3 = torch.float8_e4m3fn
# Heads, batch and keys.
LATENT_SHAPES = ((16, 64, 4096), (16, 1, 32768), (128, 64, 4096), (128, 8, 16384))
LATENT, VALUES, LATENT_PAGE = 576, 512, 64


def e4m3_against_flashinfer() -> Iterator[Result]:
    """With no scales: FlashInfer would apply that of the values in a launch of its own."""
    from benchmarks import cuda_flashinfer  # noqa: PLC0415

    for batch, keys in SHAPES:
        q, *cache = inputs(batch, keys)
        k, v = map(_rounded, cache)
        pools, table = paged(k, v)
        arrays = (q, *(x.to(E4M3) for x in pools))
        ours = partial(ag.attention, *arrays, **table)
        peers = {
            name: partial(_checked, cuda_flashinfer.decode(cores, *arrays, **table), ours, q, k, v)
            for name, cores in (("on tensor cores", True), ("without tensor cores", False))
        }
        check(ours(), q, k, v)
        nbytes = batch * keys * KEY_BYTES // 2
        yield compare(f"{batch} × {keys:,}", nbytes, timer(ours), fastest(peers))


def e4m3_decoding() -> Iterator[Result]:
    for batch, keys in SHAPES:
        yield _against_bfloat16(f"{batch} × {keys:,}", *inputs(batch, keys))


def e4m3_prefill() -> Iterator[Result]:
    for batch, queries, keys in ((4, 2048, 8192), (8, 64, 8192), (32, 5, 4096)):
        q, (_, k, v) = normal(batch, HEADS, queries, DIM), inputs(batch, keys)
        yield _against_bfloat16(f"{batch} × {queries:,} on {keys:,}", q, k, v, causal=True)


def e4m3_serving() -> Iterator[Result]:
    for name, batch in serving_batches():
        batch.k, batch.v = _rounded(batch.k), _rounded(batch.v)
        yield compare(name, batch.flops, batch.ours(**_scaled(batch.k, batch.v)), batch.ours())


def _against_bfloat16(case: str, q: Any, k: Any, v: Any, **options: Any) -> Result:
    pools, table = paged(_rounded(k), _rounded(v))
    ours = partial(ag.attention, q, **_scaled(*pools), **table, **options)
    peer = partial(ag.attention, q, *pools, **table, **options)
    _require_same(ours(), peer())
    return compare(case, len(k) * k.shape[2] * KEY_BYTES // 2, timer(ours), timer(peer))


def _rounded(x: torch.Tensor) -> torch.Tensor:
    """To values that e4m3 holds, so that both sides can have the same ones."""
    return x.to(E4M3).to(x.dtype)


def _scaled(k: torch.Tensor, v: torch.Tensor) -> dict[str, torch.Tensor]:
    scale = torch.tensor(0.5, device="cuda")
    return dict(k=(2 * k).to(E4M3), v=(2 * v).to(E4M3), k_scale=scale, v_scale=scale)


def latent_against_flashinfer() -> Iterator[Result]:
    from benchmarks import cuda_flashinfer  # noqa: PLC0415

    for heads, batch, keys in LATENT_SHAPES:
        q, k = normal(batch, heads, 1, LATENT), normal(batch, 1, keys, LATENT)
        (pool,), table = paged(k, page=LATENT_PAGE)
        ours = partial(ag.attention, q, pool, None, v_head_dim=VALUES, **table)
        call, v = cuda_flashinfer.latent(q, pool, v_head_dim=VALUES, **table), k[..., :VALUES]
        check(ours(), q, k, v)
        peer = _checked(call, ours, q, k, v)
        yield compare(f"{heads} heads, {batch} × {keys:,}", k.nbytes, timer(ours), peer)


def _checked(peer: Callable[[], Any], ours: Callable[[], Any], *arrays: torch.Tensor) -> Timer:
    """The oracle sees one head of one sequence, so the sides are also compared whole."""
    check(peer(), *arrays)
    _require_same(ours(), peer())
    return timer(peer)


def _require_same(ours: torch.Tensor, peer: torch.Tensor) -> None:
    if not (error := (ours.float() - peer.float()).norm() / peer.float().norm()) < 0.02:
        raise SystemExit(f"The sides differ, so they are not timed: relative error {error:.2g}.")
