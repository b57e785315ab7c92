"""Attention with FlexAttention functions, inside and outside of torch.compile."""

from typing import Any

import torch

from attngen.torch.functions import Mod, traced
from attngen.torch.ops import Tensor, attend


def attend_with(
    q: Tensor, k: Tensor, v: Tensor, mask_mod: Mod | None, score_mod: Mod | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`attend`, with functions in place of their expressions."""
    if mask_mod is None and score_mod is None:
        return attend(q, k, v, **options)
    if not torch.compiler.is_dynamo_compiling():
        return attend(q, k, v, *traced(mask_mod, score_mod, q.device, q, k, v), **options)
    # Dynamo carries the import out, and that registers what it must know.
    from attngen.torch.compiled import attend_in_graph  # noqa: PLC0415

    return attend_in_graph(q, k, v, mask_mod, score_mod, **options)
