"""What the WGSL families that lay rows over teams of threads share."""

from attngen.compiler.families.base import (
    CACHE_FEATURES,
    WITH_DROPOUT,
    Family,
    Plan,
    Tiling,
    require_fit,
)
from attngen.compiler.families.teams import Teams
from attngen.compiler.families.wgsl.storage import alignments, storage_of
from attngen.program.arch import Arch
from attngen.spec import Spec


class WgslTeams(Family):
    """A team's lanes exchange values through workgroup memory, unless it `needs` subgroups."""

    target = "wgsl"
    accepts = WITH_DROPOUT | CACHE_FEATURES
    most_lanes: int
    """Where they use memory."""

    def reach(self, arch: Arch) -> int:
        return max(arch.subgroup_size, 1) if self.needs else self.most_lanes

    def exchange(self, teams: Teams) -> str:
        return "none" if teams.lanes == 1 else "subgroup" if self.needs else "memory"

    def team_plan(
        self, spec: Spec, arch: Arch, tiling: Tiling, teams: Teams, shared_bytes: int
    ) -> Plan:
        require_fit(arch, tiling.threads, shared_bytes)
        storage, shuffles = storage_of(spec.dtype, arch), self.exchange(teams) == "subgroup"
        return Plan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            alignments=alignments(spec),
            features=("shader-f16",) * (storage == "f16") + ("subgroups",) * shuffles,
            subgroup_size=teams.lanes * teams.spread if shuffles else 0,
            details=dict(teams=teams, exchange=self.exchange(teams), storage=storage),
        )
