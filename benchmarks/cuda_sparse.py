"""Sparse masks and `key_blocks` on CUDA.

FlexAttention's block mask is built beforehand and not timed. All of attngen's passes are.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import attngen as ag
import attngen.torch
from benchmarks.compare import Result, compare, flops_of
from benchmarks.cuda_timing import check, normal, timer
from benchmarks.cuda_variants import causal_documents

HEADS, DIM, BLOCK = 16, 128, 128


def kept_blocks(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, keep: Any) -> Any:
    return keep[h, q_idx // BLOCK, kv_idx // BLOCK]


def image_neighbours(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (abs(q_idx // 128 - kv_idx // 128) <= 6) & (abs(q_idx % 128 - kv_idx % 128) <= 6)


def tile_neighbours(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    """On a grid of 8 x 4 x 8 tiles."""
    q, kv = q_idx // BLOCK, kv_idx // BLOCK
    is_near = (abs(q // 32 - kv // 32) <= 1) & (abs(q // 8 % 4 - kv // 8 % 4) <= 1)
    return is_near & (abs(q % 8 - kv % 8) <= 1)


def document_ids(length: int) -> torch.Tensor:
    lengths = np.random.default_rng(0).lognormal(np.log(500), 0.9, length // 100).clip(1, 8192)
    ids = np.repeat(np.arange(len(lengths)), lengths.astype(int))[:length]
    return torch.from_numpy(ids).int().cuda()


def against_flex() -> Iterator[Result]:
    torch.manual_seed(0)
    keep = torch.rand(HEADS, 256, 256, device="cuda") < 0.1
    cases = {
        "a tenth of the blocks": (32_768, kept_blocks, {"keep": keep}),
        "causal documents": (131_072, causal_documents, {"ids": document_ids(131_072)}),
        "13 × 13 neighbours": (16_384, image_neighbours, {}),
        "3 × 3 × 3 tiles": (32_768, tile_neighbours, {}),
    }
    flex = torch.compile(flex_attention, dynamic=False)
    for name, (length, function, tables) in cases.items():
        q, k, v = (normal(1, HEADS, length, DIM) for _ in "qkv")
        mask_mod = _closed_over(function, tables)
        shown = _pairs_by_block(mask_mod, length) if "keep" not in tables else keep * BLOCK**2
        block_mask = _block_mask(shown, mask_mod)
        options: dict[str, Any] = dict(mask_mod=function, inputs=tables or None)
        peer = partial(flex, q, k, v, block_mask=block_mask)
        ours = {name: partial(ag.attention, q, k, v, **options)}
        if "keep" in tables:
            given = partial(attngen.torch.flex_attention, q, k, v, block_mask=block_mask)
            ours["the same, as a BlockMask"] = given
        for side in (*ours.values(), peer):
            check(side(), q, k, v, **options)
        flops = flops_of(int(shown.sum()) * HEADS // len(shown), DIM)
        yield from (compare(case, flops, timer(x), timer(peer)) for case, x in ours.items())


def _closed_over(function: Any, tables: dict[str, Any]) -> Any:
    return lambda b, h, q_idx, kv_idx: function(b, h, q_idx, kv_idx, **tables)


def _pairs_by_block(mask_mod: Any, length: int) -> torch.Tensor:
    """[1, rows, columns], a band of rows at a time: the whole mask may not fit in memory."""
    index = torch.arange(length, device="cuda", dtype=torch.int32)
    bands = (mask_mod(0, 0, rows[:, None], index) for rows in index.split(2048))
    return torch.cat([x.view(-1, BLOCK, length // BLOCK, BLOCK).sum((1, 3)) for x in bands])[None]


def _block_mask(shown: torch.Tensor, mask_mod: Any) -> BlockMask:
    lists = []
    for flags in ((shown > 0) & (shown < BLOCK**2), shown == BLOCK**2):
        order = flags[None].int().argsort(descending=True, stable=True)
        lists += [flags[None].sum(-1).int(), order.int()]
    return BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod)


def key_blocks_against_dense() -> Iterator[Result]:
    """The peer's time is that of a call with no mask, scaled to as many pairs."""
    yield _listed("(128, 128), a tenth of 32,768", 32_768, 32_768, HEADS, (128, 128), 26)


def gathering_against_dense() -> Iterator[Result]:
    """Against the whole time of a call with no mask. Query heads share one KV head and its list."""
    for name, q_len, kv_len, size, count in (
        ("(1, 64), 16 blocks of 32,768", 32_768, 32_768, (1, 64), 16),
        ("(1, 1), 2,048 tokens of 131,072", 4_096, 131_072, (1, 1), 2_048),
        ("the same for one query", 1, 131_072, (1, 1), 2_048),
    ):
        result = _listed(name, q_len, kv_len, 1, size, count)
        dense_seconds = result.peer_seconds * kv_len / (count * size[1])
        yield Result(name, result.work, result.seconds, dense_seconds)


def _listed(
    name: str, q_len: int, kv_len: int, kv_heads: int, size: tuple[int, int], count: int
) -> Result:
    q, (k, v) = normal(1, HEADS, q_len, DIM), (normal(1, kv_heads, kv_len, DIM) for _ in "kv")
    draws = torch.rand(1, kv_heads, -(-q_len // size[0]), kv_len // size[1], device="cuda")
    lists = draws.topk(count, sorted=False).indices.int()
    ours = partial(ag.attention, q, k, v, key_blocks=lists, block_size=size)
    head, first = np.s_[:, :1], np.s_[:, :1, :1]
    wanted = ag.reference(q[first], k[head], v[head], key_blocks=lists[first], block_size=size)
    if not np.allclose(ours()[first].double().cpu().numpy(), wanted, atol=0.02 * abs(wanted).max()):
        raise SystemExit(f"{name} is wrong, so it is not timed.")
    (dense := partial(ag.attention, q, k, v))()
    keys, dense_timer = count * size[1], timer(dense)
    flops = flops_of(HEADS * q_len * keys, DIM)
    return compare(name, flops, timer(ours), lambda: dense_timer() * keys / kv_len)


def window_with_a_table() -> Iterator[Result]:
    """One call at ten times the length, against ten times the time of a short call."""
    timers = []
    for length in (10_000, 100_000, 1_000_000):
        q, k, v = (normal(1, 4, length, 64) for _ in "qkv")
        options: dict[str, Any] = dict(window=(16, 0), mask_mod=causal_documents)
        options["inputs"] = {"ids": document_ids(length)}
        call = partial(ag.attention, q, k, v, **options)
        check(call()[:, :, :4096], *(x[:, :, :4096] for x in (q, k, v)), **options)
        timers.append(timer(call))
        if len(timers) > 1:
            flops, short = flops_of(4 * 17 * length, 64), timers[-2]
            yield compare(f"{length:,}", flops, timers[-1], lambda short=short: 10 * short())


def without_a_window() -> Iterator[Result]:
    """One call of a million tokens, against ten times the time of a tenth of them."""
    for name, make in {
        "causal documents": _documents,
        "their gradients": partial(_documents, gradients=True),
        "a BlockMask of 8 blocks a row": _compact_lists,
    }.items():
        short, long = (timer(make(n)) for n in (102_400, 1_024_000))
        yield compare(name, 0, long, lambda short=short: 10 * short())


def _documents(length: int, *, gradients: bool = False) -> Any:
    q, k, v = (normal(1, 4, length, 64) for _ in "qkv")
    options: dict[str, Any] = dict(mask_mod=causal_documents, inputs={"ids": document_ids(length)})
    state = ag.attention_state(q, k, v, **options)
    check(*(x[:, :, :4096] for x in (state.out, q, k, v)), **options)
    if gradients:
        return partial(ag.attention_backward, q, k, v, state, torch.randn_like(q), **options)
    return partial(ag.attention, q, k, v, **options)


def _compact_lists(length: int) -> Any:
    q, k, v = (normal(1, 4, length, 64) for _ in "qkv")
    rows = length // BLOCK
    lists = torch.rand(1, 1, rows, rows, device="cuda").topk(8).indices.int()
    counts = torch.full((1, 1, rows), 8, dtype=torch.int32, device="cuda")
    block_mask = BlockMask.from_kv_blocks(
        *(0 * counts, lists, counts, lists), seq_lengths=(length, length), compute_q_blocks=False
    )
    call = partial(attngen.torch.flex_attention, q, k, v, block_mask=block_mask)
    keys = (lists[0, 0, -1, :, None] * BLOCK + torch.arange(BLOCK, device="cuda")).flatten()
    check(call()[:, :, -BLOCK:], q[:, :, -BLOCK:], k[:, :, keys], v[:, :, keys])
    return call
