"""One layer of a continuous batch of transformers: its write to the cache, and its attention."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from attngen.api.append import append_kv
from attngen.api.attention import attention
from attngen.base.errors import UnsupportedError
from attngen.compiler.families.decoding import DECODE_QUERIES
from attngen.program.schedule import Schedule
from attngen.torch.dynamo import untraced
from attngen.torch.ops import Tensor, drop_scratch

KEYWORD = "attngen_layer"
_PREFILL = Schedule(decode=False)


class Layer(NamedTuple):
    """What `write` leaves for `attend`, among the keywords of the model's layer."""

    keywords: dict[str, Any]
    pools: tuple[Tensor, Tensor] | None = None
    written: tuple[Tensor, ...] = ()


class _Pages(NamedTuple):
    table: Tensor
    q_lens: Tensor
    kv_lens: Tensor
    held: Tensor


# A group's first layer works them out for the rest.
_pages: "WeakKeyDictionary[Any, _Pages]" = WeakKeyDictionary()


def write(
    allocator: Any,
    k: Tensor,
    v: Tensor,
    layer: int,
    batch: dict[str, Any],
    gather: Callable[[], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """`k` and `v` are [1, heads, new tokens, dim]. `gather` is transformers' own way."""
    starts, ends = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"][allocator.layer_type]
    keywords = {"layout": "bshd", "causal": True}
    if window := getattr(allocator, "sliding_window", None):
        keywords["window"] = (window - 1, 0)
    if batch["max_length_q"] > DECODE_QUERIES:
        # A batch is padded with empty sequences, which would make it look like decoding.
        keywords["schedule"] = _PREFILL
    reads = batch["read_index"][allocator.index]
    decodes = batch.get("block_table") is not None
    # A ring, or latents that the model expands, is no pool of keys. Whole prompts read no cache.
    if not (allocator.supports_block_table and (decodes or reads.numel())):
        batch[KEYWORD] = Layer(keywords | {"cu_seqlens_q": starts, "cu_seqlens_kv": ends})
        return gather()
    if layer == allocator.layer_indices[0]:
        kv_lens, q_lens = ends.diff(), starts.diff()
        _pages[allocator] = _Pages(_table(allocator, batch), q_lens, kv_lens, kv_lens - q_lens)
    pages, (k_pool, v_pool) = _pages[allocator], _pools(allocator, layer)
    keywords |= {"page_table": pages.table, "kv_lens": pages.kv_lens}
    if decodes:
        new = [x.permute(2, 0, 1, 3) for x in (k, v)]
        place = dict(kv_lens=pages.held, q_lens=pages.q_lens, page_table=pages.table)
        append_kv(k_pool, v_pool, *new, **place, layout="bshd")
    else:
        keywords["cu_seqlens_q"] = starts
        new = [x[0].transpose(0, 1) for x in (k, v)]
        allocator.update(*new, layer, reads[:0], batch["write_index"][allocator.index])
    batch[KEYWORD] = Layer(keywords, (k_pool, v_pool), (k, v))
    return k, v


def _pools(allocator: Any, layer: int) -> list[Tensor]:
    """Without the pages of other layers, which lie in between."""
    step = allocator.block_physical_stride // allocator.tokens_per_page
    return [pool[::step] for pool in allocator.get_cache_for_block_table(layer)]


def _table(allocator: Any, batch: dict[str, Any]) -> Tensor:
    size, stride = allocator.tokens_per_page, allocator.block_physical_stride
    if batch.get("block_table") is not None:
        return batch["block_table"][allocator.index] // (stride // size)
    # Other batches list each key's place in the cache, and a page is where its first key is.
    places, kind = batch["read_index"][allocator.index], allocator.layer_type
    firsts = torch.arange(0, batch["max_length_k"][kind], size, device=places.device)
    listed = (batch["cu_seq_lens_k"][kind][:-1, None] + firsts).clamp_(max=len(places) - 1)
    return (places[listed] // stride).int()


@untraced
def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, layer: Layer, options: dict[str, Any]
) -> Tensor:
    """Gives [1, tokens, heads, dim]."""
    if layer.pools is None:
        k, v = [x[0].transpose(0, 1) for x in (k, v)]
    elif k is layer.written[0] and v is layer.written[1]:
        k, v = layer.pools
    else:
        raise UnsupportedError(
            f"{type(module).__name__} changes its keys or values after caching them, so attngen "
            'cannot read its cache in place. Use "sdpa" for its continuous batching.'
        )
    rows = q[0].transpose(0, 1) if "cu_seqlens_q" in layer.keywords else q.permute(2, 0, 1, 3)
    out = attention(rows, k, v, **layer.keywords, **options, target=None if q.is_cuda else "wgsl")
    # transformers warms its CUDA graphs up in the pool that they share.
    drop_scratch(q)
    return out.view(1, q.shape[2], q.shape[1], -1)
