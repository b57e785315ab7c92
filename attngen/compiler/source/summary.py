"""The pieces of the summary's passes that differ between masks, printed for one target."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace

from attngen.compiler.families.base import Plan, ceil_div
from attngen.compiler.key_marks import function_marks
from attngen.compiler.lowering import lower
from attngen.compiler.passes import summary as passes
from attngen.compiler.passes.minima import Trees, measured_bounds
from attngen.expr.bounds import KV_FIRST, KV_LAST, Q_FIRST, Q_LAST
from attngen.expr.distances import key_distances
from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX, ZERO, Node, minimum, var
from attngen.expr.printer import Code, Printer
from attngen.spec import Spec
from attngen.spec.pairs import ROW_OFFSET

# Of a tile, for one thread to try.
_COLUMNS = 4


def summary_code(
    spec: Spec, plan: Plan, printer: Printer, of_tile: Mapping[Node, str]
) -> SimpleNamespace | None:
    """`of_tile` names what a `tile` holds."""
    if not passes.is_summarised(spec, plan):
        return None
    bounds, band = measured_bounds(spec), key_distances(lower(spec).mask)
    cell = lower(spec).cell
    last_row, last_key = var("tile.q_last"), var("last_key")
    own = (Q_IDX, KV_IDX, Q_FIRST, Q_LAST, KV_FIRST, KV_LAST, last_row, last_key)
    names = {**of_tile, **{x: x.value for x in (*own, *bounds.row_minima, *bounds.key_minima)}}
    # The blocks of key_blocks count from a sequence's first row, and all others from position 0.
    origin = ROW_OFFSET if spec.block_size else ZERO
    sides = zip((Q_FIRST, KV_FIRST), (last_row, last_key), cell, (origin, ZERO), strict=True)
    ends = [
        minimum((first - start) // size * size + (size - 1) + start, last) if size else last
        for first, last, size, start in sides
    ]
    return SimpleNamespace(
        threads=passes.THREADS[printer.target],
        longest_run=passes.longest_run(spec, plan),
        columns=_COLUMNS,
        lanes=ceil_div(plan.tile_kv, _COLUMNS),
        follows_lists=function_marks(spec) is not None,
        has_lists=bool(passes.list_needs(spec, plan, printer.target)),
        least_distance=band and band[0],
        bounds=printer.print([bounds.everywhere, bounds.somewhere], names),
        band_shows_all=printer.print([_band_shows_all(spec)], {**of_tile, KV_LAST: "kv_last"})
        if passes.may_scan(spec, plan)
        else None,
        row_minima=[x.value for x in bounds.row_minima],
        key_minima=[x.value for x in bounds.key_minima],
        row_terms=printer.print(list(bounds.row_minima.values()), names),
        # The last row and key of the cell that starts at `q_first` and `kv_first`.
        cell_ends=[printer.print([end], names).result for end in ends] if any(cell) else None,
    )


def measured_code(
    trees: list[Trees], printer: Printer, of_tile: Mapping[Node, str]
) -> list[tuple[Trees, Code]]:
    """Each with its terms. A key's belong to no tile."""
    names = {**of_tile, Q_IDX: "q_idx", KV_IDX: "kv_idx", BATCH: "b", HEAD: "h"}
    return [(x, printer.print(list(x.terms.values()), names)) for x in trees]


def _band_shows_all(spec: Spec) -> Node:
    takes = tuple(name for name in spec.takes if name != "mask")
    return lower(replace(spec, takes=takes)).bounds.everywhere
