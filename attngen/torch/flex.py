"""PyTorch's `flex_attention`, and a Spec from the functions that it takes."""

from collections.abc import Mapping
from typing import Any

from torch.nn.attention.flex_attention import AuxOutput

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec import Spec
from attngen.torch import block_lists, operands
from attngen.torch.attending import attend_with
from attngen.torch.functions import Mod, both, spec_fields
from attngen.torch.ops import Tensor

_SPEC_FIELDS = tuple(name for name in Spec.__dataclass_fields__ if name != "inputs")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    mask_mod: Mod | None = None,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`.

    Args:
        query, key, value: [batch, heads, length, dim]. A batch of one key and value is shared.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, in torch's operations.
        block_mask: A `BlockMask`. Both its lists and its function count.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`. It needs no `BlockMask` to skip tiles. With
            one, a pair is visible if both show it.
        return_lse, return_aux: Also give each row's natural log-sum-exp, as in torch.
        kernel_options: Has no effect. It tunes torch's kernels.
    """
    q, k, v = operands.checked(query, key, value)
    if not q.ndim == k.ndim == v.ndim == 4:
        raise InputError(
            "query, key and value must be [batch, heads, length, dim]; found "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = q.shape, k.shape
    if heads != kv_heads and not enable_gqa:
        raise InputError(f"query has {heads} heads and key {kv_heads}. Pass enable_gqa=True.")
    if kv_batch != batch and kv_batch == 1 == v.shape[0]:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    if return_aux is not None:
        if return_lse:
            raise InputError("Pass either return_lse or return_aux, not both.")
        if return_aux.max_scores:
            raise UnsupportedError("attngen's kernels do not return max_scores. Ask for lse alone.")
    if block_mask is not None:
        listed = block_lists.mask_of(block_mask, (batch, heads, q_len, kv_len), q.device)
        mask_mod = both(listed, mask_mod)
    out, lse = attend_with(
        q,
        k,
        v,
        mask_mod,
        score_mod,
        scale=scale,
        by_token=operands.lies_by_token(q),
        lse=bool(return_lse if return_aux is None else return_aux.lse),
    )
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def flex_spec(
    score_mod: Mod | None = None,
    block_mask: Any = None,
    *,
    mask_mod: Mod | None = None,
    **fields: Any,
) -> tuple[Spec, dict[str, Tensor]]:
    """A Spec of FlexAttention functions, and the tensors that they capture, for `inputs=`.

    Tables are named after the variables that hold them. `fields` are the Spec's others, such as
    `head_dim`. FlexAttention counts queries from 0, so call the kernel with `q_offset=0`.
    """
    checks.known_keys("Spec field", fields, _SPEC_FIELDS)
    if block_mask is not None:
        mask_mod = both(block_lists.mask_for_any_call(block_mask), mask_mod)
    functions, tables = spec_fields(mask_mod, score_mod)
    return Spec(**functions, **fields), tables
