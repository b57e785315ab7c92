"""The mask that a BlockMask stands for.

Compiled FlexAttention shows a block of its full list whole, applies `mask_mod` in a block of its
partial list, and hides the rest. Nothing records whether the lists came from `mask_mod`, so they
are honoured, and left out only where they are proved to add nothing. That is worth proving: a mask
without tables needs no summary pass. Otherwise that pass reads one kind for each tile, and tries
pairs only in the partial blocks.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from attngen.base.errors import InputError
from attngen.expr.bounds import tile_bounds
from attngen.expr.evaluate import evaluate
from attngen.expr.node import ZERO, Node
from attngen.spec import Spec, traced_functions
from attngen.torch.dynamo import untraced
from attngen.torch.functions import Mod, traced
from attngen.torch.ops import Tensor

HIDDEN, PARTIAL, FULL = 0, 1, 2
# The size of the one block with which torch says that there is no sparsity.
_BOUNDLESS = 1 << 30


@dataclass
class _Known:
    lists: tuple[Any, ...]
    """Held, so that no other tensor takes the id of one."""
    stamp: tuple[Any, ...]
    kinds: Tensor
    add_nothing: dict[str, bool] = field(default_factory=dict)
    """For each traced mask_mod."""


_known: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()


def mask_of(block_mask: Any, shape: tuple[int, ...], device: Any) -> Mod:
    """`shape` is the call's [batch, heads, q_len, kv_len]."""
    _check_type(block_mask)
    if not torch.compiler.is_compiling():
        mask_mod: Mod = _remembered(block_mask, shape, device)
        return mask_mod
    return _listed(block_mask, _block_kinds(block_mask, shape))


def mask_for_any_call(block_mask: Any) -> Mod:
    """For a Spec, whose batch and heads are not known."""
    _check_type(block_mask)
    shape, device = (1, 1, *block_mask.shape)[-4:], block_mask.kv_num_blocks.device
    blocks = _block_kinds(block_mask, shape)
    mask = _without_tables(*traced(block_mask.mask_mod, None, device))
    if mask and not mask.reads & {"b", "h"} and _agree(mask, blocks, block_mask.BLOCK_SIZE, shape):
        return block_mask.mask_mod  # type: ignore[no-any-return]
    return _listed(block_mask, blocks)


def _check_type(block_mask: Any) -> None:
    if not isinstance(block_mask, BlockMask):
        raise InputError(
            f"block_mask must be a BlockMask; found {type(block_mask).__name__}. A function goes "
            "in mask_mod=."
        )


def _without_tables(functions: str, tables: list[Tensor]) -> Node | None:
    return None if tables else traced_functions(Spec.from_json(functions))["mask_mod"].node


@untraced
def _remembered(block_mask: Any, shape: tuple[int, ...], device: Any) -> Any:
    lists = (
        *(block_mask.kv_num_blocks, block_mask.kv_indices),
        *(block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    )
    # Nothing counts the writes to an inference tensor, and a graph is replayed after writes.
    if any(x is not None and x.is_inference() for x in lists) or (
        lists[0].is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return _listed(block_mask, _block_kinds(block_mask, shape))
    versions = [None if x is None else (id(x), x._version) for x in lists]
    stamp = (shape, block_mask.seq_lengths, block_mask.BLOCK_SIZE, *versions)
    known = _known.get(block_mask)
    if known is None or known.stamp != stamp:
        known = _known[block_mask] = _Known(lists, stamp, _block_kinds(block_mask, shape))
    functions, tables = traced(block_mask.mask_mod, None, device)
    if functions not in known.add_nothing:
        mask, size = _without_tables(functions, tables), block_mask.BLOCK_SIZE
        known.add_nothing[functions] = bool(mask and _agree(mask, known.kinds, size, shape))
    return block_mask.mask_mod if known.add_nothing[functions] else _listed(block_mask, known.kinds)


def _listed(block_mask: Any, blocks: Tensor) -> Mod:
    """A mask_mod that follows the lists, given their `_block_kinds`."""
    mask_mod, (rows, columns) = block_mask.mask_mod, block_mask.BLOCK_SIZE

    def listed_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # Sequences and heads share a summary unless the mask reads their index.
        sequence, head = b if blocks.shape[0] > 1 else 0, h if blocks.shape[1] > 1 else 0
        kind = blocks[sequence, head, q_idx // rows, kv_idx // columns]
        return (kind == FULL) | ((kind == PARTIAL) & mask_mod(b, h, q_idx, kv_idx))

    return listed_mask


def _block_kinds(block_mask: Any, shape: tuple[int, ...]) -> Tensor:
    """HIDDEN, PARTIAL or FULL for each block, as [batch or 1, heads or 1, rows, columns]."""
    batch, heads, q_len, kv_len = shape
    height, width = block_mask.BLOCK_SIZE
    rows, columns = (q_len + height - 1) // height, (kv_len + width - 1) // width
    sizes = (1, 1, *block_mask.kv_num_blocks.shape)[-3:]
    made_for = block_mask.seq_lengths
    if (
        block_mask.kv_num_blocks.ndim > 3
        or (sizes[0] != 1 and sizes[0] != batch)
        or (sizes[1] != 1 and sizes[1] != heads)
        or sizes[2] < rows
        or (height != _BOUNDLESS and (made_for[0] != q_len or made_for[1] != kv_len))
    ):
        raise InputError(
            f"block_mask has the shape {tuple(block_mask.shape)} and {sizes[2]} rows of blocks, "
            f"which does not fit [batch, heads, q_len, kv_len] = {list(shape)}. Make one for "
            "these sizes, or pass its function as mask_mod=."
        )
    # One more column takes the entries that are not in use.
    kinds = block_mask.kv_num_blocks.new_zeros((*sizes, columns + 1), dtype=torch.int32)
    for kind, counts, indices in (
        (PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            targets = torch.where(used & (indices >= 0), indices, columns).clamp(max=columns)
            kinds = kinds.scatter(3, targets.long().expand(*sizes, -1), kind)
    return kinds[:, :, :rows, :columns]


def _agree(mask: Node, blocks: Tensor, size: tuple[int, int], shape: tuple[int, ...]) -> bool:
    """Whether intervals show that `mask` is true in every full block, and false in every hidden."""
    kinds = blocks.cpu().numpy()
    b, h, row, column = np.ix_(*map(np.arange, (*shape[:2], *kinds.shape[2:])))
    q_first, kv_first = row * size[0], column * size[1]
    corners = {
        "b": b,
        "h": h,
        "q_first": q_first,
        "q_last": np.minimum(q_first + size[0], shape[2]) - 1,
        "kv_first": kv_first,
        "kv_last": np.minimum(kv_first + size[1], shape[3]) - 1,
    }
    shown, hidden = (evaluate(tile_bounds(x, ZERO).everywhere, corners, {}) for x in (mask, ~mask))
    return bool(np.all(((kinds != FULL) | shown) & ((kinds != HIDDEN) | hidden)))
