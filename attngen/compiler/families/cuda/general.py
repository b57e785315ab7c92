"""CUDA without tensor cores: true float32 arithmetic, for every type, size and alignment."""

from collections.abc import Iterator
from typing import ClassVar

from attngen.compiler.families.base import (
    CACHE_FEATURES,
    WITH_DROPOUT,
    Family,
    Plan,
    Tiling,
    require,
    require_fit,
)
from attngen.compiler.families.cuda.storage import element_alignments
from attngen.compiler.families.teams import TEAM_KNOBS, arrange, team_schedules
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec

_WARP = 32


class CudaGeneral(Family):
    name = "general"
    knobs: ClassVar = TEAM_KNOBS
    target = "cuda"
    accepts = WITH_DROPOUT | CACHE_FEATURES
    template = "cuda/general.cu.jinja"
    summary = "register-blocked float32 arithmetic and no tensor cores"

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        return team_schedules(spec, wanted, reach=_WARP, threads=128)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        threads = tiling.threads
        teams = arrange(spec, tiling, reach=_WARP, longest_step=4)
        require(threads % _WARP == 0, f"needs whole warps, and this makes {threads} threads")
        vectors = teams.k_patches * teams.lanes if spec.v_in_k else teams.vectors_per_key
        shared_bytes = tiling.tile_kv * vectors * 16
        require_fit(arch, threads, shared_bytes)
        return Plan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            alignments=element_alignments(spec),
            details=teams,
        )
