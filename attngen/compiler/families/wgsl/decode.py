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
from attngen.compiler.families.teams import Teams
from attngen.compiler.families.wgsl.teams import WgslTeams
from attngen.program.arch import Arch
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
        return decode_team_schedules(spec, wanted, self.reach(arch), arch.registers)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        teams = decode_teams(spec, tiling, self.reach(arch), longest_step=4, budget=arch.registers)
        runs = _reads_runs(spec, teams)
        threads, uses_memory = tiling.threads, self.exchange(teams) == "memory"
        mailboxes = (teams.rows * teams.step_keys, teams.step_keys + 1) * uses_memory
        shared_bytes = max(sum(16 * ceil_div(threads * n, 4) for n in mailboxes), _MERGE_BYTES)
        plan = self.team_plan(spec, arch, tiling, teams, shared_bytes)
        split = team_split(spec, tiling, teams, _FILLING_WORKGROUPS)
        return replace(plan, split=split, details=plan.details | {"runs": runs})


def _reads_runs(spec: Spec, teams: Teams) -> bool:
    """Whether lanes can keep their shares of 8-bit or 4-bit rows as words until they use them."""
    kind, sides = (
        cache_type(spec),
        ((spec.head_dim, teams.k_patches), (value_dim(spec), teams.v_patches)),
    )
    if kind.itemsize > 1 or spec.v_in_k or (spec.rope and spec.rope.rotate == "qk"):
        return False
    # A run is whole words of one block, and a word of 4-bit elements holds two quads.
    lengths = (2, 4, 8) if kind.block_bytes < kind.block else (1, 2, 4, 8)
    return all(
        dim == 4 * n * teams.lanes and (kind.block == 1 or (n in lengths and dim > kind.block))
        for dim, n in sides
    )


class WgslSubgroupDecode(WgslDecode):
    name = "decode_subgroup"
    summary = "keys split across the device, and lanes that exchange scores by subgroup shuffles"
    needs = ("subgroups",)
