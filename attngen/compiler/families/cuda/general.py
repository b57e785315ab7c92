"""CUDA without tensor cores: true float32 arithmetic, for every type, size and alignment."""

from collections.abc import Iterator
from typing import ClassVar

from attngen.base import dtypes
from attngen.compiler.families.base import SHARED_FEATURES, Family, Plan, require, require_fit
from attngen.compiler.families.teams import TEAM_KNOBS, arrange, team_schedules
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec

_WARP = 32


class CudaGeneral(Family):
    name = "general"
    knobs: ClassVar = TEAM_KNOBS
    target = "cuda"
    template = "cuda/general.cu.jinja"
    summary = "register-blocked float32 arithmetic and no tensor cores"
    accepts = SHARED_FEATURES

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        return team_schedules(spec, wanted, reach=_WARP, threads=128)

    def plan(self, spec: Spec, arch: Arch, schedule: Schedule) -> Plan:
        threads, tile_kv = schedule.threads or 0, schedule.tile_kv or 0
        teams = arrange(spec, schedule, reach=_WARP, longest_step=4)
        require(threads % _WARP == 0, f"needs whole warps, and this makes {threads} threads")
        shared_bytes = tile_kv * teams.vectors_per_key * 16
        require_fit(arch, threads, shared_bytes)
        return Plan(
            tile_q=schedule.tile_q or 0,
            tile_kv=tile_kv,
            threads=threads,
            lanes=teams.lanes,
            shared_bytes=shared_bytes,
            dynamic_shared=True,
            alignments=dict.fromkeys(("q", "k", "v", "out"), dtypes.itemsize(spec.dtype)),
            details=teams,
        )
