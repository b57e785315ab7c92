"""WGSL for a few queries: teams of threads that each stream their own keys from memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from attngen.compiler.families.base import SHARED_FEATURES, Family, Plan, ceil_div, require_fit
from attngen.compiler.families.splitting import (
    DECODE_TEAM_KNOBS,
    decode_team_schedules,
    decode_teams,
    split_of,
)
from attngen.compiler.families.teams import Teams
from attngen.compiler.families.wgsl.storage import alignments, storage_of
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec

# WebGPU does not say how large a device is. This fills the largest, and costs small ones little.
_FILLING_WORKGROUPS = 512
_MERGE_BYTES = 4096


@dataclass(frozen=True)
class Details:
    teams: Teams
    exchange: str
    """How a team's lanes share values: "subgroup", "memory", or "none" for a team of one."""
    storage: str


class WgslDecode(Family):
    name = "decode_tiled"
    knobs: ClassVar = DECODE_TEAM_KNOBS
    target = "wgsl"
    template = "wgsl/decode.wgsl.jinja"
    summary = "keys split across the device, and no need for subgroups"
    accepts = SHARED_FEATURES
    decodes = True
    k_rotations = ("inline", "prepass")

    def reach(self, arch: Arch) -> int:
        return 32

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        return decode_team_schedules(spec, wanted, self.reach(arch))

    def plan(self, spec: Spec, arch: Arch, schedule: Schedule) -> Plan:
        teams = decode_teams(spec, schedule, self.reach(arch), longest_step=4)
        threads = schedule.threads or 0
        exchange = "none" if teams.lanes == 1 else "subgroup" if self.needs else "memory"
        mailboxes = (teams.rows * teams.step_keys, teams.step_keys + 1) * (exchange == "memory")
        shared_bytes = max(sum(16 * ceil_div(threads * n, 4) for n in mailboxes), _MERGE_BYTES)
        require_fit(arch, threads, shared_bytes)
        storage, shuffles = storage_of(spec.dtype, arch), exchange == "subgroup"
        return Plan(
            tile_q=schedule.tile_q or 0,
            tile_kv=schedule.tile_kv or 0,
            threads=threads,
            lanes=teams.lanes,
            shared_bytes=shared_bytes,
            alignments=alignments(spec),
            features=("shader-f16",) * (storage == "f16") + ("subgroups",) * shuffles,
            subgroup_size=teams.lanes * shuffles,
            split=split_of(
                spec,
                schedule,
                units=threads // teams.lanes,
                unit_rows=teams.rows,
                step_keys=teams.step_keys,
                split_keys=1024,
                filling_blocks=_FILLING_WORKGROUPS,
            ),
            details=Details(teams, exchange, storage),
        )


class WgslSubgroupDecode(WgslDecode):
    name = "decode_subgroup"
    summary = "keys split across the device, and lanes that exchange scores by subgroup shuffles"
    needs = ("subgroups",)

    def reach(self, arch: Arch) -> int:
        return max(arch.subgroup_size, 1)
