"""WGSL for a few queries: teams of threads that each stream their own keys from memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from attngen.compiler.families.base import Plan, Tiling, ceil_div
from attngen.compiler.families.splitting import (
    DECODE_TEAM_KNOBS,
    decode_team_schedules,
    decode_teams,
    team_split,
)
from attngen.compiler.families.teams import patches
from attngen.compiler.families.wgsl.teams import WgslTeams
from attngen.compiler.lowering import lower
from attngen.program.arch import REGISTER_BUDGET, Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, cache_type, value_dim

# WebGPU does not say how large a device is. This fills the largest, and costs small ones little.
_FILLING_WORKGROUPS = 512
_MERGE_BYTES = 4096


class WgslDecode(WgslTeams):
    name = "decode_tiled"
    knobs: ClassVar = DECODE_TEAM_KNOBS
    template = "wgsl/decode.wgsl.jinja"
    summary = "keys split across the device, and no need for subgroups"
    decodes = True
    k_rotations = ("inline", "prepass")
    most_lanes = 32

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        reach, budget = self.reach(arch), arch.registers
        if not wanted.lanes and (lanes := _lanes_for_runs(spec, reach, budget)):
            # A tile is several steps, unless a summary can skip small ones.
            tile_kv = 64 if lower(spec).bounds.opaque else 256
            with_runs = decode_team_schedules(spec, replace(wanted, lanes=lanes), reach, budget)
            yield from (replace(schedule, tile_kv=tile_kv) for schedule in with_runs)
        yield from decode_team_schedules(spec, wanted, reach, budget)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        teams = decode_teams(spec, tiling, self.reach(arch), longest_step=4, budget=arch.registers)
        runs = _reads_runs(spec, teams.lanes)
        threads, uses_memory = tiling.threads, self.exchange(teams) == "memory"
        mailboxes = (teams.rows * teams.step_keys, teams.step_keys + 1) * uses_memory
        shared_bytes = max(sum(16 * ceil_div(threads * n, 4) for n in mailboxes), _MERGE_BYTES)
        # Runs have many teams, whose partial results would be a good part of all that is moved.
        # Mailboxes leave no room to join them.
        board_bytes = 16 * threads * teams.rows
        joins_teams = (
            runs and self.exchange(teams) == "subgroup" and board_bytes <= arch.shared_bytes
        )
        shared_bytes = max(shared_bytes, board_bytes * joins_teams)
        plan = self.team_plan(spec, arch, tiling, teams, shared_bytes)
        split = team_split(spec, tiling, teams, _FILLING_WORKGROUPS)
        if runs and teams.registers > REGISTER_BUDGET // 2:
            # Half as many such threads fit, and each takes longer to start.
            filling = ceil_div(_FILLING_WORKGROUPS * 64, threads)
            split = replace(split, filling_blocks=filling, split_keys=4 * split.split_keys)
        details = plan.details | {"runs": runs, "joins_teams": joins_teams}
        return replace(plan, split=split, details=details)


def _lanes_for_runs(spec: Spec, reach: int, budget: int) -> int | None:
    """The fewest that hold four rows. Each run costs some instructions, however short it is."""
    fitting = (n for n in (4, 8, 16, 32) if n <= reach and 16 * sum(patches(spec, n)) <= budget)
    return next((lanes for lanes in fitting if _reads_runs(spec, lanes)), None)


def _reads_runs(spec: Spec, lanes: int) -> bool:
    """Whether lanes can keep their shares of 8-bit or 4-bit rows as words until they use them."""
    kind = cache_type(spec)
    if kind.itemsize > 1 or spec.v_in_k or (spec.rope and spec.rope.rotate == "qk"):
        return False
    # A run is whole words of one block, and a word of 4-bit elements holds two quads.
    lengths = (2, 4, 8) if kind.block_bytes < kind.block else (1, 2, 4, 8)
    return all(
        dim == 4 * n * lanes and (kind.block == 1 or (n in lengths and dim > kind.block))
        for dim, n in zip((spec.head_dim, value_dim(spec)), patches(spec, lanes), strict=True)
    )


class WgslSubgroupDecode(WgslDecode):
    name = "decode_subgroup"
    summary = "keys split across the device, and lanes that exchange scores by subgroup shuffles"
    needs = ("subgroups",)
