"""Layers of transformers that pick their keys by index, as DeepSeek-V3.2's do."""

from typing import Any

import torch

from attngen.api.attention import attention
from attngen.base.errors import UnsupportedError
from attngen.compiler.families.decoding import DECODE_QUERIES
from attngen.program.schedule import Schedule
from attngen.torch.ops import Tensor

# About what it costs to gather a key for one head, against passing it in a tile.
_GATHER_COST = 16
_BY_TILES = Schedule(decode=False)


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, indices: Tensor, **options: Any
) -> Tensor:
    """`indices` are [batch, length, n], or have heads too. Causality and padding are in them.

    A dense `mask` is only the layer's other form of them, and is not read.
    """
    is_usual = indices.ndim in (3, 4) and (mask is None or isinstance(mask, torch.Tensor))
    if not is_usual or getattr(options["sinks"], "ndim", 1) > 1:
        raise UnsupportedError(
            f"{type(module).__name__} picks its keys by `indices` in a way that attngen does not "
            'know. Use "sdpa" for it.'
        )
    group = q.shape[1] // k.shape[1]
    if q.shape[2] > DECODE_QUERIES and k.shape[2] * group < _GATHER_COST * indices.shape[-1]:
        options["schedule"] = _BY_TILES
    return attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        layout="bshd",
        key_blocks=(indices[:, None] if indices.ndim == 3 else indices).int(),
        block_size=(1, 1),
        target=None if q.is_cuda else "wgsl",
        **options,
    )
