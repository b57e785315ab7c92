"""Checks of the lists that choose keys by index."""

import numpy as np

from attngen.base.arrays import Array, View, without_repeats
from attngen.base.errors import InputError
from attngen.calls.array_checks import narrowed_view, side_array
from attngen.calls.call import Call
from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX, Node, make, minimum, var
from attngen.spec import check_block_size
from attngen.spec.pairs import ROW_OFFSET

# The name of `listed_blocks` as a table, and the array row of a sequence's first query.
LISTED, FIRST_TOKEN = "the listed blocks", var("first_token")


def read_key_blocks(call: Call, given: object) -> None:
    whole = side_array("key_blocks", given, "int32")
    call.table_shapes[LISTED] = whole.shape
    call.arrays["key_blocks"] = narrowed_view("key_blocks", without_repeats(whole))


def check_key_blocks(size: tuple[int, int], call: Call) -> None:
    check_block_size(size, call.arrays)
    view, shape = call.arrays["key_blocks"], call.table_shapes[LISTED]
    _check_shape(call, shape, size[0])
    if view.size and view.shape[3] < shape[3]:
        raise InputError("key_blocks is broadcast along its last axis, so its entries repeat.")
    _check_entries(view, -(-call.kv_len // size[1]), size[1])


def listed_blocks(size: tuple[int, int], call: Call, lists: Array) -> Array:
    """Whether each list has each block."""
    # The last column takes the entries of -1.
    listed = np.zeros((*lists.shape[:3], -(-call.kv_len // size[1]) + 1), bool)
    np.put_along_axis(listed, lists, True, axis=3)
    return listed[..., :-1]


def listed_lookup(size: tuple[int, int], call: Call) -> Node:
    """Whether a pair lies in a listed block."""
    batch, heads, rows, _ = call.arrays["key_blocks"].shape
    row = (Q_IDX - ROW_OFFSET + FIRST_TOKEN) // size[0]
    head = HEAD // (call.heads // heads)
    indices = (minimum(BATCH, batch - 1), head, minimum(row, rows - 1), KV_IDX // size[1])
    return make("lookup", "bool", indices, LISTED)


def _check_shape(call: Call, shape: tuple[int, ...], rows: int) -> None:
    is_packed = "cu_seqlens_q" in call.arrays
    allowed = (
        {1} if is_packed else {1, call.batch},
        {1, call.kv_heads, call.heads},
        {-(-call.q_len // rows)},
    )
    if len(shape) != 4 or any(n not in sizes for n, sizes in zip(shape, allowed, strict=False)):
        wanted = ", ".join(" or ".join(map(str, sorted(sizes))) for sizes in allowed)
        axes = "1, heads, tokens" if is_packed else "batch, heads, query blocks"
        raise InputError(
            f"key_blocks must have the shape [{axes}, n] = ({wanted}, n); found {shape}."
        )


def _check_entries(view: View, blocks: int, keys: int) -> None:
    if (lists := view.values) is None or not lists.size:
        return
    if lists.min() < -1 or lists.max() >= blocks:
        place = _first((lists < -1) | (lists >= blocks))
        raise InputError(
            f"key_blocks{list(place)} must be one of the {blocks} blocks of {keys} keys, counted "
            f"from 0, or -1 if it is unused; found {lists[place]}."
        )
    ordered = np.sort(lists)
    if (repeats := (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
        place = _first(repeats)
        raise InputError(
            f"key_blocks{list(place[:3])} lists block {ordered[place]} more than once. Entries "
            "that are not used must be -1."
        )


def _first(flags: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))
