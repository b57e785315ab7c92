"""The arguments that flash-attn's functions share, and their results."""

import math
from functools import partial
from typing import Any

import torch

from attngen.api.attention import attention, attention_state
from attngen.base import checks
from attngen.base.errors import InputError
from attngen.torch.calls import through_operator
from attngen.torch.functions import Mod, both, traced
from attngen.torch.ops import Tensor, keywords_of

Keywords = dict[str, Any]
_LISTS = (tuple, list)


def check_axes(axes: str, **tensors: Any) -> None:
    """An axis that `axes` gives as a number must have that size."""
    names = axes.split(", ")
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise InputError(f"{name} must be a tensor; found {type(x).__name__}.")
        if x.ndim != len(names) or (
            len(names) > 2 and names[-3].isdigit() and x.shape[-3] != int(names[-3])
        ):
            raise InputError(f"{name} must have the shape [{axes}]; found {tuple(x.shape)}.")


def check_shape(name: str, x: Any, *shapes: tuple[int, ...]) -> None:
    if not isinstance(x, torch.Tensor) or not any(x.shape == shape for shape in shapes):
        found = tuple(x.shape) if isinstance(x, torch.Tensor) else type(x).__name__
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"{name} must be a tensor of the shape {wanted}; found {found}.")


def band(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any) -> Keywords:
    """Each keyword costs host time, so the absent ones are left out."""
    if hasattr(window_size, "tolist"):
        window_size = window_size.tolist()
    if not isinstance(window_size, _LISTS) or len(window_size) != 2 or None in window_size:
        raise InputError(
            "window_size must be a pair (left, right), with -1 for no limit; found "
            f"{checks.shown(window_size)}."
        )
    keywords: Keywords = {"layout": "bshd", "causal": bool(causal)}
    left, right = [int(reach) if 0 <= reach < math.inf else None for reach in window_size]
    # flash-attn lets `causal` overrule the window's right side.
    if left is not None or (right is not None and not causal):
        keywords["window"] = (left, None if causal else right)
    if softmax_scale is not None:
        keywords["scale"] = float(softmax_scale)
    if softcap and softcap > 0:
        keywords["softcap"] = float(softcap)
    return keywords


def functions(
    q: Tensor,
    batch: int,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    slopes: Tensor | None,
    leftpad: Tensor | None = None,
) -> Keywords:
    """ALiBi and padding on the left are functions too, which come before the caller's."""
    keywords: Keywords = {}
    tables = {}
    if slopes is not None:
        check_shape("alibi_slopes", slopes, (q.shape[-2],), (batch, q.shape[-2]))
        keywords["score_mod"] = _alibi if slopes.ndim == 1 else _alibi_by_sequence
        tables["slopes"] = slopes.detach().float()
    if leftpad is not None:
        keywords["mask_mod"], tables["leftpad"] = _past_padding, leftpad
    if score_mod is None and mask_mod is None:
        return keywords | {"inputs": tables, "q_offset": "end"} if tables else keywords
    if slopes is not None:
        score_mod = _after(keywords["score_mod"], tables["slopes"], score_mod)
    if leftpad is not None:
        mask_mod = both(partial(_past_padding, leftpad=leftpad), mask_mod)
    found = keywords_of(*traced(mask_mod, score_mod, q.device), from_end=True)
    return {name: found[name] for name in ("mask_mod", "score_mod", "inputs", "q_offset")}


def attend(
    q: Tensor, k: Tensor, v: Tensor, keywords: Keywords, with_lse: bool, deterministic: bool = False
) -> Any:
    if deterministic:
        # Only the operator has a backward pass to hand this to.
        state = through_operator("attention_state", q, k, v, **keywords, deterministic=True)
    elif with_lse:
        state = attention_state(q, k, v, **keywords)
    else:
        return attention(q, k, v, **keywords)
    if not with_lse:
        return state.out
    # flash-attn marks a row that sees no key with the other infinity.
    return state.out, state.lse.masked_fill(state.lse == -torch.inf, torch.inf)


def _alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, slopes: Any) -> Any:
    return score - slopes[h] * abs(q_idx - kv_idx)


def _alibi_by_sequence(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, slopes: Any) -> Any:
    return score - slopes[b, h] * abs(q_idx - kv_idx)


def _past_padding(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, leftpad: Any) -> Any:
    return kv_idx >= leftpad[b]


def _after(alibi: Mod, slopes: Tensor, score_mod: Mod | None) -> Mod:
    def combined(score: Any, *indices: Any) -> Any:
        score = alibi(score, *indices, slopes=slopes)
        return score if score_mod is None else score_mod(score, *indices)

    return combined
