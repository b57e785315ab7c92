"""What the decode families share: how heads, queries and keys are laid over a block's units."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from attngen.compiler.families.base import Plan, Split, Tiling, ceil_div, require
from attngen.compiler.families.teams import Teams, patches
from attngen.program.arch import REGISTER_BUDGET, Arch
from attngen.program.formula import Formula
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec

MOST_QUERIES = 16
DECODE_TEAM_KNOBS: dict[str, tuple[int, ...]] = dict(
    tile_kv=(32, 64, 128), threads=(64, 128, 256), lanes=(4, 8, 16, 32)
)
_MOST_TEAMS = 16
# In the unit of wgmma's costs, and fitted like them.
_JOIN_COST = 1400


def queries_in(rows: int, spec: Spec) -> int:
    """The tile_q of a block with room for this many rows."""
    room = max(rows // spec.q_heads_per_kv, 1)
    if spec.block_size:
        return max(n for n in range(1, room + 1) if spec.block_size[0] % n == 0)
    return min(room, MOST_QUERIES)


def split_of(
    spec: Spec,
    tiling: Tiling,
    *,
    units: int,
    unit_rows: int,
    step_keys: int,
    split_keys: int,
    filling_blocks: Formula,
) -> Split:
    tile_q, tile_kv, rows = tiling.tile_q, tiling.tile_kv, units * unit_rows
    require(tile_q <= rows, f"tile_q must be at most {rows} with these threads")
    require(tile_kv % step_keys == 0, f"tile_kv must be a multiple of {step_keys}")
    if spec.block_size:
        require(spec.block_size[0] % tile_q == 0, "tile_q must divide the rows of block_size")
    head_blocks = ceil_div(spec.q_heads_per_kv, rows // tile_q)
    return Split(
        block_heads=ceil_div(spec.q_heads_per_kv, head_blocks),
        units=units,
        unit_rows=unit_rows,
        step_keys=step_keys,
        most_parts=min(units, tile_kv // step_keys),
        split_keys=split_keys,
        filling_blocks=filling_blocks,
    )


def beside_others(split: Split, arch: Arch, shared_bytes: int) -> Split:
    return replace(split, runs_alone=split.runs_alone or 2 * shared_bytes > arch.shared_bytes)


def splitting_cost(
    spec: Spec, plan: Plan, multiprocessors: int, *, key_cost: float
) -> Callable[[Shape], float]:
    """For a call whose blocks are too few to fill the device without splitting their keys."""
    assert plan.split
    group = spec.q_heads_per_kv
    head_blocks = ceil_div(group, plan.split.block_heads)

    def estimate(shape: Shape) -> float:
        items = (
            shape.batch * shape.heads // group * head_blocks * ceil_div(shape.q_len, plan.tile_q)
        )
        if not 0 < 2 * items <= multiprocessors:
            return math.inf
        steps = ceil_div(shape.kv_len, plan.tile_kv * (multiprocessors // items))
        return _JOIN_COST + key_cost * steps * plan.tile_kv

    return estimate


def decode_team_schedules(
    spec: Spec, wanted: Schedule, reach: int, budget: int = REGISTER_BUDGET
) -> Iterator[Schedule]:
    """The fewest lanes that leave registers to spare, or else the most that there are."""
    choices = [lanes for lanes in (1, 2, 4, 8, 16, 32) if min(reach, 4) <= lanes <= reach]
    # Few enough for many threads to have loads in flight.
    easy = [lanes for lanes in choices if _registers(spec, lanes, 4) <= budget // 2]
    lanes = wanted.lanes or (easy[0] if easy else choices[-1])
    for most_threads in (128, 64, 32):
        threads = wanted.threads or max(min(most_threads, _MOST_TEAMS * lanes), 32)
        teams = max(threads // lanes, 1)
        if spec.block_size and not wanted.threads and threads > 32:
            # In a long call, teams that have no rows of their own would idle.
            rows = spec.block_size[0] * spec.q_heads_per_kv
            if 2 * rows <= teams * _team_rows(spec, lanes, budget):
                continue
        tile_q = queries_in(teams * _team_rows(spec, lanes, budget), spec)
        yield Schedule(tile_q=tile_q, tile_kv=64, threads=threads, lanes=lanes)


def decode_teams(
    spec: Spec, tiling: Tiling, reach: int, *, longest_step: int, budget: int = REGISTER_BUDGET
) -> Teams:
    lanes, threads, tile_kv = tiling.lanes, tiling.threads, tiling.tile_kv
    require(
        lanes.bit_count() == 1 and lanes <= reach, f"lanes must be a power of two up to {reach}"
    )
    require(threads % lanes == 0, "threads must be a multiple of lanes")
    # A step holds all its keys and values in registers.
    longest = max(min(longest_step, budget // 16 * longest_step // sum(patches(spec, lanes))), 1)
    step_keys = max(keys for keys in range(1, longest + 1) if tile_kv % keys == 0)
    return Teams(lanes, _team_rows(spec, lanes, budget), *patches(spec, lanes), 1, step_keys)


def team_split(spec: Spec, tiling: Tiling, teams: Teams, filling_blocks: Formula) -> Split:
    return split_of(
        spec,
        tiling,
        units=tiling.threads // teams.lanes,
        unit_rows=teams.rows,
        step_keys=teams.step_keys,
        split_keys=1024,
        filling_blocks=filling_blocks,
    )


def _team_rows(spec: Spec, lanes: int, budget: int) -> int:
    fitting = (n for n in (4, 2) if n <= lanes and _registers(spec, lanes, n) <= budget)
    return next(fitting, 1)


def _registers(spec: Spec, lanes: int, rows: int) -> int:
    return 4 * rows * sum(patches(spec, lanes))
