"""How kernels without tensor cores lay rows over threads.

A team of `lanes` threads shares `rows` query rows. Each lane keeps 1 / lanes of all those
rows' Q and output in registers, so every K or V value that it reads feeds `rows` multiply-adds.
Each lane also owns the softmax of one of the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from attngen.compiler.families.base import Tiling, ceil_div, require
from attngen.program.arch import REGISTER_BUDGET
from attngen.program.schedule import Schedule
from attngen.spec import Spec, value_dim

TEAM_KNOBS: dict[str, tuple[int, ...]] = dict(
    tile_q=(32, 64, 128, 256),
    tile_kv=(8, 16, 32, 64),
    threads=(64, 128, 256),
    lanes=(1, 2, 4, 8, 16, 32),
)
_LANES = (1, 2, 4, 8, 16, 32)
_ROWS = (4, 2, 1)
# For every so many floats of its budget, a thread holds a four-element vector of the next tile.
REGISTERS_A_PREFETCH = 16


@dataclass(frozen=True)
class Teams:
    lanes: int
    rows: int
    k_patches: int
    """Four-element pieces of a query or key in each lane."""
    v_patches: int
    spread: int
    """Distance between a team's threads. At 2, neighbours read the same address, which doubles
    the rate of 16-byte shared-memory loads on NVIDIA GPUs."""
    step_keys: int
    """Keys in one unrolled softmax step."""

    @property
    def registers(self) -> int:
        """Floats of Q and output in a thread."""
        return 4 * self.rows * (self.k_patches + self.v_patches)

    @property
    def vectors_per_key(self) -> int:
        return (self.k_patches + self.v_patches) * self.lanes


def arrange(spec: Spec, tiling: Tiling, *, reach: int, longest_step: int) -> Teams:
    """The teams of `tiling`, where threads up to `reach` apart can exchange values."""
    tile_q, lanes, threads = tiling.tile_q, tiling.lanes, tiling.threads
    require(lanes in _LANES and lanes <= reach, f"lanes must be a power of two up to {reach}")
    rows = tile_q * lanes // threads
    require(
        rows in _ROWS and rows <= lanes and rows * threads == tile_q * lanes and tile_q % rows == 0,
        "tile_q * lanes / threads, the rows in a thread, must be 1, 2 or 4, and at most lanes",
    )
    return Teams(
        lanes,
        rows,
        *patches(spec, lanes),
        spread=2 if 1 < lanes <= reach // 2 and threads % (2 * lanes) == 0 else 1,
        step_keys=max(keys for keys in range(1, longest_step + 1) if tiling.tile_kv % keys == 0),
    )


def team_shapes(
    dims: tuple[int, int], wanted: Schedule, *, reach: int, best_rows: int, budget: int
) -> list[tuple[int, int]]:
    """Lanes and rows. First come `best_rows` rows, and the fewest lanes that fit in registers."""

    def cost(shape: tuple[int, int]) -> tuple[int, bool, int, int]:
        lanes, rows = shape
        registers = 4 * rows * sum(ceil_div(dim, 4 * lanes) for dim in dims)
        idle_lanes = lanes > ceil_div(max(dims), 4)
        return max(registers - budget, 0), idle_lanes, abs(rows - best_rows), lanes

    choices = [wanted.lanes] if wanted.lanes else [lanes for lanes in _LANES if lanes <= reach]
    return sorted(((lanes, rows) for lanes in choices for rows in _ROWS if rows <= lanes), key=cost)


def team_schedules(
    spec: Spec,
    wanted: Schedule,
    *,
    reach: int,
    threads: int,
    best_rows: int = 4,
    budget: int = REGISTER_BUDGET,
) -> Iterator[Schedule]:
    dims = spec.head_dim, value_dim(spec)
    for lanes, rows in team_shapes(dims, wanted, reach=reach, best_rows=best_rows, budget=budget):
        tile_q = wanted.tile_q or max((wanted.threads or threads) * rows // lanes, 1)
        count = wanted.threads or min(max(tile_q * lanes // rows, 1), 4096)
        most_keys = budget // REGISTERS_A_PREFETCH * count // (sum(patches(spec, lanes)) * lanes)
        for tile_kv in (32, 16, 8, 4, 2, 1):
            if tile_kv <= max(most_keys, 4):
                yield Schedule(tile_q=tile_q, tile_kv=tile_kv, threads=count, lanes=lanes)


def patches(spec: Spec, lanes: int) -> tuple[int, int]:
    return ceil_div(spec.head_dim, 4 * lanes), ceil_div(value_dim(spec), 4 * lanes)
