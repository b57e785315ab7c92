"""WGSL: register-blocked float32 arithmetic over key tiles staged in workgroup memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from attngen.base import dtypes
from attngen.compiler.families.base import (
    SHARED_FEATURES,
    Family,
    Plan,
    ceil_div,
    require,
    require_fit,
)
from attngen.compiler.families.teams import TEAM_KNOBS, Teams, arrange, team_schedules
from attngen.compiler.families.wgsl.storage import alignments, storage_of
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, value_dim

_THREADS = 128
_STEP_KEYS = 8
# Each is unrolled and holds registers, and drivers take minutes to compile thousands.
_MOST_FETCHES = 48


@dataclass(frozen=True)
class Details:
    teams: Teams
    exchange: str
    """How a team's lanes share values: "subgroup", "memory", or "none" for a team of one."""
    storage: str
    widen_tiles: bool
    """Whether tiles are staged as float32, which converts once a tile rather than once a read."""
    k_fetches: int
    v_fetches: int


class WgslTiled(Family):
    name = "tiled"
    knobs: ClassVar = TEAM_KNOBS
    target = "wgsl"
    template = "wgsl/tiled.wgsl.jinja"
    summary = "register-blocked tiles"
    accepts = SHARED_FEATURES

    # Passing more than two rows' scores through workgroup memory costs more than it saves.
    best_rows = 2

    def reach(self, arch: Arch) -> int:
        return 64

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        threads = min(_THREADS, max(arch.max_threads, 1))
        schedules = team_schedules(
            spec, wanted, reach=self.reach(arch), threads=threads, best_rows=self.best_rows
        )
        for schedule in schedules:
            # A smaller tile beats a large one that has to give up float32 staging.
            key_bytes = 4 * (spec.head_dim + value_dim(spec))
            room = arch.shared_bytes - (0 if self.needs else 64 * threads)
            if (
                wanted.tile_kv
                or schedule.tile_kv == 1
                or (schedule.tile_kv or 0) * key_bytes <= room
            ):
                yield schedule

    def plan(self, spec: Spec, arch: Arch, schedule: Schedule) -> Plan:
        threads, tile_kv = schedule.threads or 0, schedule.tile_kv or 0
        size = dtypes.itemsize(spec.dtype)
        # From the fastest form to the smallest.
        for longest_step, staged_size in ((_STEP_KEYS, 4), (4, 4), (4, size), (2, size), (1, size)):
            teams = arrange(spec, schedule, reach=self.reach(arch), longest_step=longest_step)
            exchange = "none" if teams.lanes == 1 else "subgroup" if self.needs else "memory"
            arrays = [
                tile_kv * teams.lanes * 4 * staged_size * n
                for n in (teams.k_patches, teams.v_patches)
            ]
            if exchange == "memory":
                arrays += [
                    4 * threads * teams.rows * teams.step_keys,
                    4 * threads * (teams.step_keys + 1),
                ]
            # WebGPU rounds each variable up to 16 bytes.
            shared_bytes = sum(16 * ceil_div(nbytes, 16) for nbytes in arrays)
            if shared_bytes <= arch.shared_bytes:
                break
        require_fit(arch, threads, shared_bytes)
        fetches = [
            ceil_div(tile_kv * n * teams.lanes, threads) for n in (teams.k_patches, teams.v_patches)
        ]
        require(
            sum(fetches) <= _MOST_FETCHES, f"{threads} threads are too few for tile_kv={tile_kv}"
        )
        storage = storage_of(spec.dtype, arch)
        shuffles = exchange == "subgroup"
        return Plan(
            tile_q=schedule.tile_q or 0,
            tile_kv=tile_kv,
            threads=threads,
            lanes=teams.lanes,
            shared_bytes=shared_bytes,
            alignments=alignments(spec),
            features=("shader-f16",) * (storage == "f16") + ("subgroups",) * shuffles,
            subgroup_size=teams.lanes * teams.spread if shuffles else 0,
            details=Details(
                teams=teams,
                exchange=exchange,
                storage=storage,
                widen_tiles=staged_size == 4,
                k_fetches=fetches[0],
                v_fetches=fetches[1],
            ),
        )


class WgslSubgroup(WgslTiled):
    name = "subgroup"
    summary = "register-blocked tiles whose lanes exchange scores by subgroup shuffles"
    needs = ("subgroups",)
    best_rows = 4

    def reach(self, arch: Arch) -> int:
        return max(arch.subgroup_size, 1)
