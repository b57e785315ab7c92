"""Many upstream gradients at once, as from `is_grads_batched`: one backward pass for each."""

from collections.abc import Sequence
from typing import Any

import torch

from attngen.base.errors import UnsupportedError
from attngen.torch.ops import Tensor, sliced

# Autograd's own vmap is an older one than torch.vmap. This is its outermost level.
_LEVEL = 1
_LIBRARY = torch.library.Library("attngen", "IMPL")


def register(operator: Any) -> None:
    """For an operator that gives a list of tensors, for which torch has no such loop."""

    def each_slice(count: int, axes: Sequence[Any], arguments: Sequence[Any]) -> list[Tensor]:
        found = [operator(*sliced([*arguments], axes, n)) for n in range(count)]
        return [torch.stack(parts) for parts in zip(*found, strict=True)]

    def under_vmap(info: Any, axes: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
        found = each_slice(info.batch_size, axes, arguments)
        return found, [0] * len(found)

    def under_autograds_vmap(*arguments: Any) -> list[Tensor]:
        axes = [0 if _is_batched(x) else None for x in arguments]
        plain = [
            torch._remove_batch_dim(x, _LEVEL, 1, 0) if _is_batched(x) else x for x in arguments
        ]
        if any(map(_is_batched, plain)):
            raise UnsupportedError(
                "attngen takes one level of is_grads_batched or vectorize=True, and this call is "
                "within another. Loop over the outer one."
            )
        found = each_slice(len(plain[axes.index(0)]), axes, plain)
        return [torch._add_batch_dim(x, 0, _LEVEL) for x in found]

    torch.library.register_vmap(operator, under_vmap)
    _LIBRARY.impl(operator, under_autograds_vmap, "Batched")


def _is_batched(x: object) -> bool:
    return isinstance(x, torch.Tensor) and bool(torch._C._functorch.is_legacy_batchedtensor(x))
