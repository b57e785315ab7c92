"""Prove on the host, by intervals, that a BlockMask's lists add nothing to its function.

It judges each run of unlisted blocks whole, so that its work follows the listed ones.
"""

from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.expr.bounds import tile_bounds
from attngen.expr.evaluate import evaluate
from attngen.expr.node import ZERO, Node

# Counts [batch or 1, heads or 1, rows] and their entries, or None twice.
Lists = tuple[Any, Any]


def add_nothing(
    partial: Lists, full: Lists, mask: Node, size: tuple[int, int], shape: tuple[int, ...]
) -> bool:
    """Whether `mask` is true in every full block, and false in every block of neither list."""
    rows, columns = (-(-length // side) for length, side in zip(shape[2:], size, strict=True))
    given = [counts.shape[:2] for counts, _ in (partial, full) if counts is not None]
    own = [n if name in mask.reads else 1 for name, n in zip("bh", shape, strict=False)]
    places = (*np.broadcast_shapes(tuple(own), *given), rows)
    partials, fulls = (_blocks(*lists, places, columns) for lists in (partial, full))
    edges = [np.full((*places, 1), edge) for edge in (-1, columns)]
    listed = np.sort(np.concatenate([*edges, partials, fulls], axis=-1))

    def holds_in(test: Node, first: Array, end: Array) -> bool:
        is_run = first < end
        runs = np.stack([*np.nonzero(is_run)[:3], first[is_run], end[is_run]])
        return _holds_in(tile_bounds(test, ZERO).everywhere, runs, size, shape)

    shows_full = holds_in(mask, fulls, np.minimum(fulls + 1, columns))
    return shows_full and holds_in(~mask, listed[..., :-1] + 1, listed[..., 1:])


def _blocks(counts: Any, entries: Any, places: tuple[int, ...], columns: int) -> Array:
    """The entries at each of the `places`, with `columns` for those that name no block."""
    if counts is None:
        return np.zeros((*places, 0), int)
    counts = counts.cpu().numpy()[:, :, : places[2], None]
    entries = entries[:, :, : places[2], : counts.max(initial=0)].cpu().numpy().astype(int)
    is_used = (np.arange(entries.shape[-1]) < counts) & (entries >= 0) & (entries < columns)
    return np.broadcast_to(np.where(is_used, entries, columns), (*places, entries.shape[-1]))


def _holds_in(everywhere: Node, runs: Array, size: tuple[int, int], shape: tuple[int, ...]) -> bool:
    """Each column of `runs` is a sequence, a head, a row of blocks, a first block and an end."""

    def holds(b: Array, h: Array, row: Array, first: Array, end: Array) -> Array:
        corners = {
            "b": b,
            "h": h,
            "q_first": row * size[0],
            "q_last": np.minimum((row + 1) * size[0], shape[2]) - 1,
            "kv_first": first * size[1],
            "kv_last": np.minimum(end * size[1], shape[3]) - 1,
        }
        return np.broadcast_to(evaluate(everywhere, corners, {}), row.shape)

    # Intervals are wider than the truth, so a run that fails may yet hold in each of its halves.
    while (runs := runs[:, ~holds(*runs)]).size:
        b, h, row, first, end = runs
        if not holds(b, h, row, first, first + 1).all():
            return False
        middle = (first + end) // 2
        runs = np.concatenate([[b, h, row, first, middle], [b, h, row, middle, end]], axis=1)
    return True
