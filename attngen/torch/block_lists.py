"""The mask that a BlockMask stands for.

Compiled FlexAttention shows a block of its full list whole, applies `mask_mod` in a block of its
partial list, and hides the rest. Nothing records whether the lists came from `mask_mod`, so kernels
follow them, unless they are proved to add nothing. That is worth proving: a mask without tables
needs no passes before its attention.
"""

import operator
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from attngen.base.errors import InputError
from attngen.expr.node import Node
from attngen.spec import Spec, traced_functions
from attngen.torch.block_proofs import add_nothing
from attngen.torch.dynamo import untraced
from attngen.torch.functions import Mod, traced
from attngen.torch.ops import Tensor

# The size of the one block with which torch says that there is no sparsity.
_BOUNDLESS = 1 << 30
# Marks in a tree are slower to read. They pay in rows of many blocks, with many for each entry.
_MANY_BLOCKS, _BLOCKS_TO_AN_ENTRY = 1024, 64


@dataclass
class _Known:
    lists: tuple[Any, ...]
    """Held, so that no other tensor takes the id of one."""
    stamp: tuple[Any, ...]
    add_nothing: dict[str, bool] = field(default_factory=dict)
    """For each traced mask_mod."""


_known: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()


def mask_of(block_mask: Any, shape: tuple[int, ...], device: Any) -> Mod:
    """`shape` is the call's [batch, heads, q_len, kv_len]."""
    _check_type(block_mask)
    _check_fit(block_mask, shape)
    if not torch.compiler.is_compiling() and _is_implied(block_mask, shape, device):
        return block_mask.mask_mod  # type: ignore[no-any-return]
    return _following(block_mask)


def mask_for_any_call(block_mask: Any) -> Mod:
    """For a Spec, whose batch and heads are not known."""
    _check_type(block_mask)
    shape, device = (1, 1, *block_mask.shape)[-4:], block_mask.kv_num_blocks.device
    _check_fit(block_mask, shape)
    mask = _without_tables(*traced(block_mask.mask_mod, None, device))
    if mask and not mask.reads & {"b", "h"} and _add_nothing(block_mask, mask, shape):
        return block_mask.mask_mod  # type: ignore[no-any-return]
    return _following(block_mask)


def _check_type(block_mask: Any) -> None:
    if not isinstance(block_mask, BlockMask):
        raise InputError(
            f"block_mask must be a BlockMask; found {type(block_mask).__name__}. A function goes "
            "in mask_mod=."
        )


def _check_fit(block_mask: Any, shape: tuple[int, ...]) -> None:
    (batch, heads, q_len, kv_len), height = shape, block_mask.BLOCK_SIZE[0]
    sizes, made_for = (1, 1, *block_mask.kv_num_blocks.shape)[-3:], block_mask.seq_lengths
    if (
        block_mask.kv_num_blocks.ndim > 3
        or (sizes[0] != 1 and sizes[0] != batch)
        or (sizes[1] != 1 and sizes[1] != heads)
        or sizes[2] < (q_len + height - 1) // height
        or (height != _BOUNDLESS and (made_for[0] != q_len or made_for[1] != kv_len))
    ):
        raise InputError(
            f"block_mask has the shape {tuple(block_mask.shape)} and {sizes[2]} rows of blocks, "
            f"which does not fit [batch, heads, q_len, kv_len] = {list(shape)}. Make one for "
            "these sizes, or pass its function as mask_mod=."
        )


def _lists(block_mask: Any) -> list[tuple[Any, Any]]:
    """The partial and the full list, as counts [batch or 1, heads or 1, rows] and their entries.

    Both are None for a list that is missing, or has no room for an entry.
    """
    sizes, lists = (1, 1, *block_mask.kv_num_blocks.shape)[-3:], []
    for counts, entries in (
        (block_mask.kv_num_blocks, block_mask.kv_indices),
        (block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is None or entries.shape[-1] == 0:
            lists.append((None, None))
        elif counts.shape == sizes and entries.shape[:-1] == sizes:
            lists.append((counts, entries))
        else:
            lists.append((counts.expand(sizes), entries.expand(*sizes, -1)))
    return lists


def _following(block_mask: Any) -> Mod:
    """A mask_mod that follows the lists. `flex_spec` names its tables after these variables."""
    (kv_num_blocks, kv_indices), (full_kv_num_blocks, full_kv_indices) = _lists(block_mask)
    mask_mod, (batch, heads, _) = block_mask.mask_mod, (1, 1, *block_mask.kv_num_blocks.shape)[-3:]
    # Under torch.compile, this keeps them constants.
    rows, keys = map(operator.index, block_mask.BLOCK_SIZE)
    entries = sum(x.shape[-1] for x in (kv_indices, full_kv_indices) if x is not None)
    is_short = _is_short(entries, block_mask.seq_lengths[1] // keys)

    def listed_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # Sequences and heads share a summary unless the mask reads their index.
        place = b if batch > 1 else 0, h if heads > 1 else 0, q_idx // rows
        is_full = _is_listed(full_kv_num_blocks, full_kv_indices, place, kv_idx, keys, is_short)
        is_partial = _is_listed(kv_num_blocks, kv_indices, place, kv_idx, keys, is_short)
        return is_full | (is_partial & mask_mod(b, h, q_idx, kv_idx))

    return listed_mask


def _is_short(entries: int, blocks: int) -> bool:
    """Under torch.compile, only a branch turns a symbolic answer into a constant."""
    if blocks < _MANY_BLOCKS or blocks < _BLOCKS_TO_AN_ENTRY * entries:  # noqa: SIM103
        return False
    return True


def _is_listed(
    counts: Any, entries: Any, place: tuple[Any, ...], kv_idx: Any, keys: int, is_short: bool
) -> Any:
    if counts is None:
        return kv_idx.new_zeros((), dtype=torch.bool)
    return _LISTED(entries[(*place, 0)], counts[place], kv_idx, keys, is_short)


def _without_tables(functions: str, tables: list[Tensor]) -> Node | None:
    return None if tables else traced_functions(Spec.from_json(functions))["mask_mod"].node


def _add_nothing(block_mask: Any, mask: Node, shape: tuple[int, ...]) -> bool:
    partial, full = _lists(block_mask)
    return add_nothing(partial, full, mask, block_mask.BLOCK_SIZE, shape)


@untraced
def _is_implied(block_mask: Any, shape: tuple[int, ...], device: Any) -> bool:
    """Whether the lists, as they are now, add nothing to their mask_mod."""
    lists = (
        *(block_mask.kv_num_blocks, block_mask.kv_indices),
        *(block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    )
    # Nothing counts the writes to an inference tensor, and a graph is replayed after writes.
    if any(x is not None and x.is_inference() for x in lists) or (
        lists[0].is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return False
    functions, tables = traced(block_mask.mask_mod, None, device)
    if tables:
        return False
    versions = [None if x is None else (id(x), x._version) for x in lists]
    stamp = (shape, block_mask.BLOCK_SIZE, *versions)
    known = _known.get(block_mask)
    if known is None or known.stamp != stamp:
        known = _known[block_mask] = _Known(lists, stamp)
    if functions not in known.add_nothing:
        mask = _without_tables(functions, tables)
        known.add_nothing[functions] = bool(mask and _add_nothing(block_mask, mask, shape))
    return known.add_nothing[functions]


def _listed(first: Tensor, count: Tensor, kv_idx: Tensor, keys: int, is_short: bool) -> Tensor:
    return kv_idx.new_empty((), dtype=torch.bool)


# Stands for the node of expr/lists.py, in a trace and in torch.compile's graph. It never runs.
torch.library.define(
    "attngen::_listed",
    "(Tensor first, Tensor count, Tensor kv_idx, int keys, bool is_short) -> Tensor",
)
torch.library.register_fake("attngen::_listed", _listed)
_LISTED = torch.ops.attngen._listed.default
