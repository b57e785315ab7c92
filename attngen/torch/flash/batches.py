"""flash-attn's functions on whole sequences, padded or packed."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from attngen.base.errors import UnsupportedError
from attngen.torch.flash.arguments import Keywords, attend, band, check_axes, functions
from attngen.torch.functions import Mod
from attngen.torch.ops import Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """Attention on [batch, length, heads, dim]. The last query stands at the last key.

    Args:
        dropout_p: The chance that a weight is dropped. The seed is from torch's generator.
        window_size: Inclusive distances to the left and right. A negative one is no limit.
        softcap: Scores become `softcap * tanh(score / softcap)`, if it is positive.
        alibi_slopes: [heads] or [batch, heads]. A score loses its slope times the distance.
        deterministic: Gradients have the same bits on every run.
        return_attn_probs: Gives `(out, lse, an empty tensor)`, as flash-attn does without dropout.
        score_mod, mask_mod: FlexAttention functions, applied after all the rest.
    """
    check_axes("batch, length, heads, dim", q=q, k=k, v=v)
    keywords = band(softmax_scale, causal, window_size, softcap)
    keywords |= functions(q, q.shape[0], score_mod, mask_mod, alibi_slopes)
    return _attend(q, k, v, keywords, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """`flash_attn_func` on sequences packed into [tokens, heads, dim].

    Args:
        cu_seqlens_q, cu_seqlens_k: [batch + 1] offsets, from 0.
        max_seqlen_q, max_seqlen_k: Not needed: the kernels read the lengths on the device.
        block_table: [batch, most blocks]. k and v are then [blocks, block size, heads, dim].
    """
    check_axes("tokens, heads, dim", q=q)
    check_axes("batch + 1", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    keywords = band(softmax_scale, causal, window_size, softcap) | {"cu_seqlens_q": cu_seqlens_q}
    keywords |= functions(q, len(cu_seqlens_q) - 1, score_mod, mask_mod, alibi_slopes)
    if block_table is None:
        keywords["cu_seqlens_kv"] = cu_seqlens_k
    else:
        keywords |= {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    return _attend(q, k, v, keywords, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """`flash_attn_func`, with q, k and v stacked as [batch, length, 3, heads, dim]."""
    check_axes("batch, length, 3, heads, dim", qkv=qkv)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """`flash_attn_func`, with k and v stacked as [batch, length, 2, heads, dim]."""
    check_axes("batch, length, 2, heads, dim", kv=kv)
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """`flash_attn_varlen_func`, with q, k and v stacked as [tokens, 3, heads, dim]."""
    check_axes("tokens, 3, heads, dim", qkv=qkv)
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """`flash_attn_varlen_func`, with k and v stacked as [tokens, 2, heads, dim]."""
    check_axes("tokens, 2, heads, dim", kv=kv)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap,
        alibi_slopes, deterministic, return_attn_probs, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip


class _WithoutGradients(torch.autograd.Function):  # type: ignore[misc]
    """flash-attn runs such a call forward, so only its backward pass is refused."""

    @staticmethod
    def forward(ctx: Any, result: Any, *arrays: Tensor) -> Any:
        return result.clone() if isinstance(result, torch.Tensor) else result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError(
            "attngen has no backward pass for a call with a block_table. Gather its keys and "
            "values into plain tensors."
        )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: Keywords,
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if dropout_p and return_attn_probs:
        raise UnsupportedError(
            "return_attn_probs with dropout asks for the attention weights, which are never stored."
        )
    if dropout_p:
        keywords["dropout"] = float(dropout_p)
    arrays = (q, k, v, *keywords.get("inputs", {}).values())
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
    if trains and "page_table" in keywords:
        with torch.no_grad():
            result = attend(q, k, v, keywords, return_attn_probs)
        result = _WithoutGradients.apply(result, *arrays)
    else:
        # `deterministic` is about gradients alone: outputs always are.
        result = attend(q, k, v, keywords, return_attn_probs, trains and deterministic)
    return (*result, q.new_empty(0)) if return_attn_probs else result
