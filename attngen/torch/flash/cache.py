"""flash-attn's function for a KV cache: an append, and then attention."""

from collections.abc import Sequence
from typing import Any

import torch

from attngen.base.arrays import needs_gradients
from attngen.base.errors import InputError
from attngen.program.schedule import Schedule
from attngen.spec.rope import Rope
from attngen.torch.flash.arguments import (
    Keywords,
    attend,
    band,
    check_axes,
    check_shape,
    functions,
)
from attngen.torch.flash.checked_append import checked_append
from attngen.torch.functions import Mod
from attngen.torch.gradients import require_differentiable
from attngen.torch.ops import Tensor

# Only the decode kernel splits keys.
_UNSPLIT = Schedule(decode=False)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """Writes any `k` and `v` into the caches, in place, and is then `flash_attn_func` on those.

    Args:
        k_cache, v_cache: [slots, length, heads, dim], or pools of blocks with a `block_table`.
        rotary_cos, rotary_sin: [positions, rotated columns / 2], for `q` and `k`. Both start at
            `cache_seqlens`. With neither `causal` nor a window, all of `q` stays there.
        cache_seqlens: Where each sequence's keys end, before the append. Default: the whole cache.
        cache_batch_idx: [batch], each sequence's slot.
        cache_leftpad: [batch], where each sequence's keys begin.
        num_splits: 1 keeps the keys whole. With any other number, attngen splits them as it
            sees fit.
    """
    check_axes("batch, length, heads, dim", q=q, k_cache=k_cache, v_cache=v_cache)
    batch = q.shape[0]
    held: Any = cache_seqlens
    if isinstance(held, (int, torch.SymInt)):
        held = q.new_full((batch,), held, dtype=torch.int32)
    by_sequence = dict(
        cache_seqlens=held, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad
    )
    for name, x in by_sequence.items():
        if x is not None:
            check_shape(name, x, (batch,))
    place: Keywords = {"layout": "bshd", "kv_lens": held}
    if block_table is not None and cache_batch_idx is not None:
        raise InputError("block_table and cache_batch_idx both say where a sequence is. Pass one.")
    if block_table is not None:
        place["page_table"] = block_table
    elif cache_batch_idx is not None:
        # A slot is a page, so nothing is gathered.
        place["page_table"] = cache_batch_idx[:, None]
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    keywords = band(softmax_scale, causal, window_size, softcap) | place
    if num_splits == 1:
        keywords["schedule"] = _UNSPLIT
    keywords |= functions(q, batch, score_mod, mask_mod, alibi_slopes, cache_leftpad)
    rotation = _rotation(rotary_cos, rotary_sin, rotary_interleaved)
    if k is None and v is None and not rotation:
        return attend(q, k_cache, v_cache, keywords, return_softmax_lse)
    if k is None or v is None or held is None:
        raise InputError(
            "An append needs all of k, v and cache_seqlens, and rotary tables need an append."
        )
    check_axes("batch, length, heads, dim", k=k, v=v)
    keywords |= rotation | {"kv_lens": held + k.shape[1]}
    rows, advances = q.shape[1], bool(causal) or "window" in keywords
    # By default the queries end where the keys do.
    if rotation and not (rows == k.shape[1] and (advances or rows == 1)):
        steps = torch.arange(rows, dtype=torch.int32, device=held.device) * advances
        keywords["q_positions"] = held[:, None] + steps
    query, options = _without_gradients(q, keywords) if torch.is_grad_enabled() else (q, keywords)
    checked_append(
        k_cache, v_cache, k, v, query, held, with_lse=bool(return_softmax_lse), **options
    )
    return attend(q, k_cache, v_cache, keywords, return_softmax_lse)


def _without_gradients(q: Tensor, keywords: Keywords) -> tuple[Tensor, Keywords]:
    """The append takes none. Those that attention would refuse are refused before it."""
    tables = keywords.get("inputs") or {}
    named = [("q", q), *(("inputs", x) for x in tables.values())]
    if not (learners := [name for name, x in named if needs_gradients(name, x)]):
        return q, keywords
    require_differentiable(learners, keywords)
    return q.detach(), keywords | {"inputs": {n: x.detach() for n, x in tables.items()} or None}


def _rotation(cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> Keywords:
    if cos is None and sin is None:
        return {}
    if cos is None or sin is None:
        raise InputError("rotary_cos and rotary_sin go together. Pass both or neither.")
    check_axes("positions, rotated columns / 2", rotary_cos=cos, rotary_sin=sin)
    rope = Rope(
        style="interleaved" if interleaved else "half", dim=2 * int(cos.shape[1]), rotate="q"
    )
    return {"rope": rope, "rope_tables": (cos.float(), sin.float())}
