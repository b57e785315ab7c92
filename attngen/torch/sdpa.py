"""PyTorch's `scaled_dot_product_attention`."""

import math
from typing import Any

import torch

from attngen.base.errors import InputError
from attngen.torch import operands
from attngen.torch.ops import Tensor, attend, is_watched, launch


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query, key, value: [..., heads, length, dim]. The leading axes broadcast.
        attn_mask: Booleans, True where the key is visible, or floats to add to the scores.
        dropout_p: The chance that a weight is dropped. The seed is from torch's generator.
        is_causal: Row `i` sees keys `j <= i`, whatever the two lengths are.
        scale: A number, or a tensor of one. Default `dim ** -0.5`.
        enable_gqa: Neighbouring query heads share a head of `key` and `value`.
    """
    q, k, v = operands.checked(query, key, value)
    if type(scale) is torch.Tensor:
        scale = _as_number(scale)
    is_plain = _is_plain(q, k, v, enable_gqa)
    if is_plain and attn_mask is None and not (dropout_p or is_watched(q)):
        # Each keyword costs host time.
        keywords: dict[str, Any] = {"q_offset": 0, "causal": True} if is_causal else {}
        if scale is not None:
            keywords["scale"] = scale
        return launch(q, k, v, keywords, operands.lies_by_token(q))[0]
    mask, from_end, out_shape = attn_mask, False, None
    if mask is not None and type(mask).__name__ == "CausalBias":
        # From torch.nn.attention.bias: a tensor in name only, which stands for an alignment.
        mask, is_causal, from_end = None, True, _is_from_end(mask, q, k)
    if mask is not None:
        _check_mask(mask)
    if not is_plain:
        q, k, v, mask, out_shape = _with_four_axes(q, k, v, mask, enable_gqa)
    is_boolean = mask is not None and mask.dtype == torch.bool
    out, _ = attend(
        q,
        k,
        v,
        mask=mask if is_boolean else None,
        bias=None if is_boolean else mask,
        from_end=from_end,
        causal=bool(is_causal),
        scale=scale,
        dropout=dropout_p,
        by_token=out_shape is None and operands.lies_by_token(q),
    )
    return out if out_shape is None else out.view(out_shape)


def _as_number(scale: Tensor) -> float:
    if scale.numel() != 1 or (scale.requires_grad and torch.is_grad_enabled()):
        raise InputError(f"scale must be one number that needs no gradients; found {scale!r}.")
    return float(scale.item())


def _is_from_end(bias: Any, q: Tensor, k: Tensor) -> bool:
    if bias.variant.name != "LOWER_RIGHT":
        return False
    if bias.seq_len_q != q.shape[-2] or bias.seq_len_kv != k.shape[-2]:
        raise InputError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}), but there are "
            f"{q.shape[-2]} queries and {k.shape[-2]} keys. Make one for these lengths."
        )
    return True


def _check_mask(mask: Tensor) -> None:
    if not isinstance(mask, torch.Tensor):
        raise InputError(f"attn_mask must be a tensor; found {type(mask).__name__}.")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InputError(f"attn_mask must hold booleans or floats; found {mask.dtype}.")


def _is_plain(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    a, b, c = q.shape, k.shape, v.shape
    if not (len(a) == len(b) == len(c) == 4 and a[0] == b[0] == c[0] and b[1] == c[1]):
        return False
    return bool(a[1] == b[1] or b[1] == 1 or enable_gqa)


def _with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Broadcasts the leading axes and folds them into one. The last result is the output shape."""
    ranks = [q.ndim, k.ndim, v.ndim]
    if min(ranks) < 2:
        raise _mismatch("Each must have at least the axes [length, dim]", q, k, v)
    rank = max(*ranks, 4)
    padded = [x[(None,) * (rank - x.ndim)] for x in (q, k, v)]
    counts = [x.shape[-3] for x in padded]
    heads = counts[0] if enable_gqa else _broadcast(counts)
    if heads is None or any(count != heads and (not count or heads % count) for count in counts):
        problem = "The heads must match, or with enable_gqa=True divide those of query"
        raise _mismatch(problem, q, k, v)
    batch = []
    for axis in range(rank - 3):
        if (size := _broadcast([x.shape[axis] for x in padded])) is None:
            raise _mismatch("The leading axes must broadcast", q, k, v)
        batch.append(size)

    def folded(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] != count and x.shape[-3] != 1:
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, -1, -1).flatten(0, -4)

    if mask is not None and rank > 4 and mask.ndim > 3:
        sizes = zip(mask.shape[:-3][::-1], batch[::-1], strict=False)
        if mask.ndim > rank or any(size != 1 and size != full for size, full in sizes):
            raise InputError(f"attn_mask {tuple(mask.shape)} must broadcast to the batch {batch}.")
        mask = folded(mask, mask.shape[-3])
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(counts[1], counts[2])
    out_shape = (*batch, heads, q.shape[-2], v.shape[-1])[-max(ranks) :]
    q, k, v = padded
    return folded(q, heads), folded(k, kv_heads), folded(v, kv_heads), mask, out_shape


def _broadcast(sizes: list[int]) -> int | None:
    others = [size for size in sizes if size != 1] or [1]
    return others[0] if all(size == others[0] for size in others) else None


def _mismatch(problem: str, q: Tensor, k: Tensor, v: Tensor) -> InputError:
    return InputError(
        f"{problem}; found query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}."
    )
