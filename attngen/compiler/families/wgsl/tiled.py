"""WGSL: register-blocked float32 arithmetic over key tiles staged in workgroup memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from attngen.base import dtypes
from attngen.compiler.families.base import Plan, Tiling, ceil_div, require
from attngen.compiler.families.teams import TEAM_KNOBS, arrange, team_schedules
from attngen.compiler.families.wgsl.decode import WgslDecode, WgslSubgroupDecode
from attngen.compiler.families.wgsl.scheduled import with_schedule
from attngen.compiler.families.wgsl.teams import WgslTeams
from attngen.program.arch import REGISTER_BUDGET, Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, converts_cache, value_dim

_THREADS = 128
_STEP_KEYS = 8
# Each is unrolled and holds registers, and drivers take minutes to compile thousands.
MOST_FETCHES = 48


class WgslTiled(WgslTeams):
    name = "tiled"
    # At large heads, only a few rows to a tile leave a thread few registers to hold.
    knobs: ClassVar = TEAM_KNOBS | {"tile_q": (8, 16, *TEAM_KNOBS["tile_q"])}
    template = "wgsl/tiled.wgsl.jinja"
    summary = "register-blocked tiles"
    most_lanes = 64
    # Passing more than two rows' scores through workgroup memory costs more than it saves.
    best_rows = 2
    streamer = WgslDecode()

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        # With fewer registers each, more threads keep a tile as large.
        most = _THREADS if arch.registers == REGISTER_BUDGET else 2 * _THREADS
        threads = min(most, max(arch.max_threads, 1))
        schedules = team_schedules(
            spec,
            wanted,
            reach=self.reach(arch),
            threads=threads,
            best_rows=self.best_rows,
            budget=arch.registers,
        )
        for schedule in schedules:
            # A smaller tile beats a large one that has to give up float32 staging.
            key_bytes = 4 * (spec.head_dim + value_dim(spec) * (not spec.v_in_k))
            room = arch.shared_bytes - (0 if self.needs else 64 * threads)
            if (
                wanted.tile_kv
                or schedule.tile_kv == 1
                or (schedule.tile_kv or 0) * key_bytes <= room
            ):
                yield schedule

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        threads, tile_kv = tiling.threads, tiling.tile_kv
        size = 4 if converts_cache(spec) else dtypes.itemsize(spec.dtype)
        # From the fastest form to the smallest.
        for longest_step, staged_size in ((_STEP_KEYS, 4), (4, 4), (4, size), (2, size), (1, size)):
            teams = arrange(spec, tiling, reach=self.reach(arch), longest_step=longest_step)
            staged = (teams.k_patches, 0 if spec.v_in_k else teams.v_patches)
            arrays = [tile_kv * teams.lanes * 4 * staged_size * n for n in staged]
            if self.exchange(teams) == "memory":
                arrays += [
                    4 * threads * teams.rows * teams.step_keys,
                    4 * threads * (teams.step_keys + 1),
                ]
            # WebGPU rounds each variable up to 16 bytes.
            shared_bytes = sum(16 * ceil_div(nbytes, 16) for nbytes in arrays)
            if shared_bytes <= arch.shared_bytes:
                break
        plan = self.team_plan(spec, arch, tiling, teams, shared_bytes)
        fetches = [ceil_div(tile_kv * n * teams.lanes, threads) for n in staged]
        require(
            sum(fetches) <= MOST_FETCHES, f"{threads} threads are too few for tile_kv={tile_kv}"
        )
        # Tiles that are staged as float32 are converted once, rather than at each read.
        staging = dict(widen_tiles=staged_size == 4, k_fetches=fetches[0], v_fetches=fetches[1])
        return replace(plan, details=plan.details | staging)

    def for_mixed_batches(self, spec: Spec, arch: Arch, plan: Plan) -> Plan:
        return with_schedule(spec, arch, plan, self.streamer)


class WgslSubgroup(WgslTiled):
    name = "subgroup"
    summary = "register-blocked tiles whose lanes exchange scores by subgroup shuffles"
    needs = ("subgroups",)
    best_rows = 4
    streamer = WgslSubgroupDecode()
