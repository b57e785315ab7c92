"""Which pairs a mask shows, and what a kernel does with each tile, worked out on the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.base.arrays import Array, packed_strides, to_host
from attngen.calls.call import Call
from attngen.compiler.lowering import lower
from attngen.expr.evaluate import evaluate
from attngen.oracle import attention as oracle
from attngen.spec import Spec

SKIPPED, PARTIAL, FULL = range(3)
KINDS = ("skipped", "partial", "full")


@dataclass(frozen=True)
class TileMap:
    lengths: tuple[int, int]
    tile: tuple[int, int]
    kinds: Array
    """For each tile, SKIPPED, PARTIAL (it runs the mask code) or FULL."""
    shares: Array
    """For each cell of a picture, the share of its pairs that are visible."""
    visible_pairs: int

    def cell_kinds(self) -> Array:
        """`kinds` at the size of the picture. A cell over tiles of several kinds is PARTIAL."""
        lowest = highest = self.kinds
        for axis, cells in enumerate(self.shares.shape):
            starts = cell_starts(self.lengths[axis], cells)
            first = starts // self.tile[axis]
            last = (np.append(starts[1:], self.lengths[axis]) - 1) // self.tile[axis]
            lowest, highest = (
                pick(pick.reduceat(kinds, first, axis), kinds.take(last, axis))
                for pick, kinds in ((np.minimum, lowest), (np.maximum, highest))
            )
        return np.where(lowest == highest, lowest, PARTIAL)


def cell_starts(length: int, cells: int) -> Array:
    return np.arange(cells) * length // cells


def tile_map(spec: Spec, call: Call, tile: tuple[int, int], picture: tuple[int, int]) -> TileMap:
    """Of the last head of the last sequence of `call`, whose rows and keys are all valid."""
    lengths = (call.q_len, call.kv_len)
    tiles = _Grid(lengths, *(np.arange(0, n, size) for n, size in zip(lengths, tile, strict=True)))
    cells = _Grid(lengths, *map(cell_starts, lengths, map(min, picture, lengths)))
    offset = 0
    for group in oracle.row_groups(spec, call):
        if (group.sequence.b, group.h) == (call.batch - 1, call.heads - 1):
            offset, visible = group.sequence.q_offset, group.visible()
            tiles.add(group.rows[:, 0], visible)
            cells.add(group.rows[:, 0], visible)
    if lower(spec).bounds.opaque:
        whole = tiles.column_starts + tile[1] <= call.kv_len
        visited, unmasked = tiles.counts > 0, (tiles.shares() == 1) & whole
    else:
        visited, unmasked = _by_bounds(spec, call, tiles, tile, offset)
    kinds = np.where(visited, np.where(unmasked, FULL, PARTIAL), SKIPPED)
    return TileMap(lengths, tile, kinds, cells.shares(), int(tiles.counts.sum()))


class _Grid:
    """Counts the visible pairs in each cell."""

    def __init__(self, lengths: tuple[int, int], row_starts: Array, column_starts: Array) -> None:
        self.lengths, self.row_starts, self.column_starts = lengths, row_starts, column_starts
        self.counts = np.zeros((len(row_starts), len(column_starts)), np.int64)

    def add(self, rows: Array, visible: Array) -> None:
        by_row = np.add.reduceat(visible, self.column_starts, axis=1, dtype=np.int64)
        np.add.at(self.counts, np.searchsorted(self.row_starts, rows, "right") - 1, by_row)

    def shares(self) -> Array:
        heights = np.diff(self.row_starts, append=self.lengths[0])
        widths = np.diff(self.column_starts, append=self.lengths[1])
        return np.asarray(self.counts / np.outer(heights, widths))


def _by_bounds(
    spec: Spec, call: Call, tiles: _Grid, tile: tuple[int, int], offset: int
) -> tuple[Array, Array]:
    """Evaluates the very expressions that are printed into the kernel."""
    lowered, rows, keys = lower(spec), tiles.row_starts[:, None], tiles.column_starts
    values: dict[str, Any] = {
        "b": call.batch - 1,
        "h": call.heads - 1,
        "valid_keys": call.kv_len,
        "q_first": rows + offset,
        "q_last": np.minimum(rows + tile[0], call.q_len) - 1 + offset,
        "kv_first": keys,
    }
    arrays = {}
    for name, table in lowered.tables.items():
        array = to_host(call.arrays[name])
        arrays[name] = array.reshape(-1)
        for axis, stride in enumerate(packed_strides(array.shape)):
            values |= {table.size(axis): array.shape[axis], table.stride(axis): stride}
    last_key = np.minimum(keys + tile[1], call.kv_len) - 1
    bounds = lowered.bounds
    reached = evaluate(bounds.earliest_key, values, arrays) <= last_key
    visited = reached & evaluate(bounds.somewhere, values | {"kv_last": last_key}, arrays)
    unmasked = evaluate(bounds.everywhere, values | {"kv_last": keys + tile[1] - 1}, arrays)
    return np.broadcast_to(visited, tiles.counts.shape), unmasked
