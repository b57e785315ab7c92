"""WGSL gradients, on the forward kernels' teams.

A workgroup owns `tile_kv` rows or keys, and visits the other side's, `tile_q` at a time. Two teams
share a few of the owned ones: the first holds q or k, and the second grad_out or v. So a thread has
as many registers and multiply-adds for each value that it reads as in the forward kernel.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import ClassVar

from attngen.compiler.families.base import WITH_DROPOUT, Plan, Tiling, ceil_div, require
from attngen.compiler.families.teams import (
    REGISTERS_A_PREFETCH,
    TEAM_KNOBS,
    Teams,
    arrange,
    patches,
    team_shapes,
)
from attngen.compiler.families.wgsl.teams import WgslTeams
from attngen.compiler.families.wgsl.tiled import MOST_FETCHES
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, value_dim

_THREADS = 128
# The rows that key_gradients weighs before it adds them to its sums.
_STAGES = 4
# Four-element vectors that cover the banks of workgroup memory once.
_BANKS = 8
_VOTE_BYTES = 32


class WgslBackward(WgslTeams):
    name = "backward_tiled"
    accepts = WITH_DROPOUT - {"page_table"}
    knobs: ClassVar = TEAM_KNOBS | dict(
        tile_q=(4, 8, 16, 32), tile_kv=(8, 16, 32, 64, 128), stages=(1, 2, 4)
    )
    k_rotations = ("prepass",)
    template = "wgsl/backward.wgsl.jinja"
    summary = "Scores are computed anew, in register-blocked tiles"
    most_lanes = 64
    best_rows = 2
    longest_step = 4

    def exchange(self, teams: Teams) -> str:
        return "subgroup" if self.needs else "memory"

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        widest = max(spec.head_dim, value_dim(spec))
        threads = wanted.threads or min(_THREADS, max(arch.max_threads, 1))
        shapes = team_shapes(
            (widest, widest),
            wanted,
            reach=self.reach(arch) // 2,
            best_rows=self.best_rows,
            budget=arch.registers,
        )
        for (lanes, rows), visited in product(shapes, (32, 16, 8, 4, 2, 1)):
            fetches = ceil_div(2 * visited * max(patches(spec, lanes)) * lanes, threads)
            if fetches * REGISTERS_A_PREFETCH <= arch.registers or visited <= 2:
                yield Schedule(
                    tile_q=visited,
                    tile_kv=max(threads * rows // (2 * lanes), 1),
                    threads=threads,
                    lanes=lanes,
                    stages=_STAGES,
                )

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        threads, visited, lanes = tiling.threads, tiling.tile_q, tiling.lanes
        require(threads % (2 * lanes) == 0, "threads must be a multiple of 2 * lanes")
        require(visited <= threads, "tile_q must be at most threads")
        require(
            2 * lanes * tiling.tile_kv in (threads, 2 * threads, 4 * threads),
            "2 * tile_kv * lanes / threads, the keys in a thread, must be 1, 2 or 4",
        )
        first_teams = replace(tiling, tile_q=tiling.tile_kv, tile_kv=visited, threads=threads // 2)
        teams = arrange(
            spec, first_teams, reach=self.reach(arch) // 2, longest_step=self.longest_step
        )
        held = max(teams.k_patches, teams.v_patches)
        require(
            not self.needs or 8 * teams.rows * held <= arch.registers,
            "a subgroup has too few registers for these heads",
        )
        fetches = ceil_div(visited * held * lanes, threads)
        require(2 * fetches <= MOST_FETCHES, f"{threads} threads are too few for tile_q={visited}")
        # An odd count puts the two teams' reads in different banks.
        staged = held | (lanes < _BANKS)
        shared_bytes = 16 * visited * (2 * staged * lanes + 1) + _VOTE_BYTES
        if not self.needs:
            shared_bytes += 16 * ceil_div(threads * teams.rows * teams.step_keys, 4)
            shared_bytes += 16 * ceil_div(threads * (teams.step_keys + 1), 4)
        # The pass for the sinks has only a float for each thread.
        plan = self.team_plan(spec, arch, tiling, teams, max(shared_bytes, 4 * threads))
        takes_turns = bool(self.needs) and teams.step_keys % 2 == tiling.stages % 2 == 0
        details = dict(
            patches=held, staged_patches=staged, fetches=fetches, takes_turns=takes_turns
        )
        return replace(plan, subgroup_size=2 * plan.subgroup_size, details=plan.details | details)


class WgslSubgroupBackward(WgslBackward):
    name = "backward_subgroup"
    summary = "Scores are computed anew, in register-blocked tiles whose lanes exchange by shuffles"
    needs = ("subgroups",)
    best_rows = 4
    longest_step = 8
