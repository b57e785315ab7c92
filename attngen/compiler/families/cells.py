"""Tiles for a mask that reads its tables by block. One that lies in a block runs no mask code."""

from collections.abc import Iterator
from dataclasses import replace

from attngen.compiler.families.base import Plan
from attngen.compiler.lowering import lower
from attngen.program.schedule import Schedule
from attngen.spec import Spec

_LEAST_TILE = 32


def fits_cells(spec: Spec, plan: Plan) -> bool:
    rows, keys = lower(spec).cell
    return rows % plan.tile_q == keys % plan.tile_kv == 0


def fitting_schedules(spec: Spec, plan: Plan, wanted: Schedule) -> Iterator[Schedule]:
    """Those with smaller tiles than `plan` that fit along both axes, or else along one."""
    rows, keys = lower(spec).cell
    tile_q = wanted.tile_q or _fitting(plan.tile_q, rows)
    tile_kv = wanted.tile_kv or _fitting(plan.tile_kv, keys)
    if not (plan.split or wanted.threads):
        for q, kv in ((tile_q, tile_kv), (plan.tile_q, tile_kv), (tile_q, plan.tile_kv)):
            if (q, kv) != (plan.tile_q, plan.tile_kv):
                yield replace(wanted, tile_q=q, tile_kv=kv)


def _fitting(tile: int, cell: int) -> int:
    sizes = (size for size in (tile, 128, 64, _LEAST_TILE) if size <= tile and cell % size == 0)
    return next(sizes, tile)
