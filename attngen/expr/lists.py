"""Whether a key's block is in a counted list, which is how a BlockMask names its blocks.

The node has the block's keys as its value. Its operands are lookups of the list's first entry and
of its count, and `kv_idx`. So whatever finds, checks or renames a function's tables sees these too.
A fourth, the constant true, says that the list is far shorter than a row of blocks.
"""

from typing import Any

import numpy as np

from attngen.base.errors import InputError
from attngen.expr.node import KV_IDX, TRUE, Node, make, walk

# The bits of a block's lists share a word.
MOST_LISTS = 2
MOST_KEYS = 2**30


def listed(
    entries: Any,
    counts: Any,
    place: tuple[Any, ...],
    kv_idx: Any,
    keys: int,
    is_short: bool = False,
) -> Any:
    """Whether `kv_idx // keys` is among the first `counts[place]` of `entries[place]`.

    `place` is three indices, and each is clamped to each table, a negative one too.
    """
    if hasattr(type(kv_idx), "node"):
        operands = entries[(*place, 0)].node, counts[place].node, kv_idx.node, *(TRUE,) * is_short
        return type(kv_idx)(make("listed", "bool", operands, keys))
    place = tuple(np.maximum(index, 0) for index in place)
    count, block = counts[place], kv_idx // keys
    found = np.zeros(np.broadcast(count, block).shape, bool)
    for n in range(min(np.max(count, initial=0), entries.shape[-1])):
        found = found | ((n < count) & (entries[(*place, n)] == block))
    return found


def lists_of(root: Node) -> dict[tuple[str, str], int]:
    """For the names of each list's entries and counts: the keys in a block."""
    tests = (node for node in walk(root) if node.op == "listed")
    return {(node.args[0].value, node.args[1].value): node.value for node in tests}


def are_short(root: Node) -> bool:
    return all(node.args[-1] is TRUE for node in walk(root) if node.op == "listed")


def check_lists(role: str, root: Node) -> None:
    tests = [node for node in walk(root) if node.op == "listed"]
    if not tests:
        return
    if role != "mask_mod" or not all(map(_is_well_formed, tests)):
        raise InputError(
            f"{role} cannot follow these lists of blocks. Only a mask can, with kv_idx unchanged, "
            "and with integer tables of 4 and 3 axes that are read at one place."
        )
    if len(lists_of(root)) > MOST_LISTS or len({node.value for node in tests}) > 1:
        raise InputError(f"{role} may follow {MOST_LISTS} lists of blocks, with one block size.")


def _is_well_formed(test: Node) -> bool:
    first, count, key, *hint = test.args
    kinds = [(x.op, x.type, len(x.args)) for x in (first, count)]
    are_tables = kinds == [("lookup", "int", 4), ("lookup", "int", 3)]
    return are_tables and first.args[:3] == count.args and key is KV_IDX and hint in ([], [TRUE])
