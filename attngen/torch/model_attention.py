"""The attention function for transformers."""

from typing import Any

import torch
import transformers
from torch.nn.attention.flex_attention import BlockMask

from attngen.base.errors import InputError, UnsupportedError
from attngen.torch import (
    block_lists,
    model_batching,
    model_indices,
    model_pages,
    model_positions,
    operands,
    unserved_models,
)
from attngen.torch.attending import attend_with
from attngen.torch.model_documents import attend_within, documents_of
from attngen.torch.model_masks import ModelMask, describe_mask
from attngen.torch.ops import Tensor, is_watched, launch

NAME = "attngen"
# Keywords that change what a layer computes, and that no mask repeats.
_REFUSED = {
    "block_indices": "picks its keys by `block_indices`",
    "head_mask": "is given a `head_mask`",
}
_NOTABLE = frozenset({*_REFUSED, "cache", "block_table", "output_attentions", model_pages.KEYWORD})
_logger = transformers.utils.logging.get_logger("transformers.attngen")


def register() -> None:
    transformers.AttentionInterface.register(NAME, attention_forward)
    transformers.AttentionMaskInterface.register(NAME, describe_mask)
    unserved_models.watch_for(NAME)
    model_positions.watch_for(NAME)
    model_batching.admit(NAME)


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and gives a contiguous [batch, length, heads, dim]."""
    if not _NOTABLE.isdisjoint(others):
        _check_others(module, others)
        if layer := others.get(model_pages.KEYWORD):
            sinks = s_aux if sinks is None else sinks
            if (
                not (position_bias is attention_mask is indices is None)
                or getattr(sinks, "ndim", 1) > 1
            ):
                raise UnsupportedError(
                    f"{type(module).__name__} has a bias or mask of its own, which attngen does "
                    "not take in continuous batching."
                )
            sinks = None if sinks is None else sinks.float()
            extras = {"scale": scaling, "softcap": softcap or None, "sinks": sinks}
            return model_pages.attend(module, query, key, value, layer, extras), None
    q, k, v = operands.checked(query, key, value)
    if indices is not None:
        sinks = s_aux if sinks is None else sinks
        extras = {"scale": scaling, "softcap": softcap or None, "sinks": sinks}
        extras |= {"bias": position_bias, "dropout": dropout}
        return model_indices.attend(module, q, k, v, attention_mask, indices, **extras), None
    mask, documents = attention_mask, documents_of(q, k, attention_mask, others)
    has_extras = dropout or not (softcap is position_bias is s_aux is sinks is documents is None)
    if type(mask) is ModelMask and not (has_extras or is_watched(q)) and mask.serves(q, k):
        return launch(q, k, v, {**mask.keywords(), "scale": scaling}, True, transposes=True)
    if q.shape[0] != k.shape[0] and min(q.shape[0], k.shape[0]) == 1:
        # Learned queries have a batch of one.
        batch = max(q.shape[0], k.shape[0])
        q, k, v = [x.expand(batch, -1, -1, -1) for x in (q, k, v)]
    sinks = s_aux if sinks is None else sinks
    for_each_row = sinks is not None and sinks.ndim > 1
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": None if for_each_row else sinks,
        "bias": position_bias,
        "by_token": bool(q.shape[2] != 1),  # One token lies alike either way.
        "lse": for_each_row,
        "dropout": dropout,
    }
    if isinstance(mask, ModelMask) and not mask.describes(q, k):
        mask = mask.dense()
    if isinstance(mask, ModelMask):
        mask_mod, more = mask.traced() if documents is None else mask.untraced()
    elif isinstance(mask, BlockMask):
        mask_mod, more = block_lists.mask_of(mask, (*q.shape[:3], k.shape[2]), q.device), {}
    elif mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask_mod, more = None, _causal(sliding_window, q.shape[2]) if causal else {}
    else:
        mask_mod, more = None, _given(mask, position_bias, k.shape[2])
    if documents is None:
        out, lse = attend_with(q, k, v, mask_mod, None, **options | more)
    else:
        has_lists = isinstance(mask, BlockMask) and mask_mod is not mask.mask_mod
        out, lse = attend_within(
            documents, q, k, v, mask_mod, has_lists=has_lists, **options | more
        )
    if for_each_row and lse is not None:
        # The backward pass needs the output as it was.
        out = (out.clone() if out.requires_grad else out).mul_(
            torch.sigmoid(lse[..., None] - sinks)
        )
    return out.transpose(1, 2), None


def _check_others(module: Any, others: dict[str, Any]) -> None:
    for name, what in _REFUSED.items():
        if others.get(name) is not None:
            raise UnsupportedError(
                f'{type(module).__name__} {what}, which attngen does not take. Use "sdpa" for it.'
            )
    is_paged = type(others.get("cache")).__name__ == "PagedAttentionCache" or "read_index" in others
    if model_pages.KEYWORD not in others and (is_paged or others.get("block_table") is not None):
        raise UnsupportedError(
            f"attngen cannot read the paged cache of {type(module).__name__}. Continuous batching "
            "needs the cache of transformers 5.27, and layers that write to it themselves."
        )
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        _logger.warning_once('attngen never forms attention weights. Use "eager" to see them.')


def _causal(sliding_window: int | None, q_len: int) -> dict[str, Any]:
    """With no mask, a lone query is the last token. More start at 0: a cache may have room."""
    reach = None if sliding_window is None else sliding_window - 1
    return {"causal": True, "from_end": bool(q_len == 1), "left": reach}


def _given(mask: Any, bias: Tensor | None, kv_len: int) -> dict[str, Any]:
    """Keywords for a dense mask of the caller's or the model's own."""
    if not isinstance(mask, torch.Tensor) or not (
        mask.dtype == torch.bool or mask.is_floating_point()
    ):
        raise InputError(
            "A layer's attention_mask must be a tensor of booleans, or of floats to add to the "
            f"scores; found {getattr(mask, 'dtype', type(mask).__name__)}."
        )
    mask = mask[..., :kv_len]
    if mask.dtype == torch.bool:
        return {"mask": mask}
    return {"bias": mask if bias is None else mask + bias}
