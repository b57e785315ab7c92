"""The kernel families, and the choice among them."""

import contextlib
from dataclasses import replace

from attngen.base import checks
from attngen.base.errors import UnsupportedError
from attngen.compiler.families.base import Family, Plan, Tiling, require
from attngen.compiler.families.cells import fitting_schedules
from attngen.compiler.families.cuda.backward import CudaMmaBackward, CudaWgmmaBackward
from attngen.compiler.families.cuda.backward_general import CudaBackward
from attngen.compiler.families.cuda.decode import CudaGeneralDecode, CudaMmaDecode
from attngen.compiler.families.cuda.general import CudaGeneral
from attngen.compiler.families.cuda.mma import CudaMma, CudaTuringMma
from attngen.compiler.families.cuda.mma_scheduled import CudaScheduledMma
from attngen.compiler.families.cuda.short_mma import CudaShortMma
from attngen.compiler.families.cuda.short_wgmma import CudaShortWgmma
from attngen.compiler.families.cuda.wgmma import CudaScheduledWgmma, CudaWgmma
from attngen.compiler.families.cuda.wide_wgmma import CudaWideWgmma, CudaWideWgmmaDecode
from attngen.compiler.families.wgsl.backward import WgslBackward, WgslSubgroupBackward
from attngen.compiler.families.wgsl.decode import WgslDecode, WgslSubgroupDecode
from attngen.compiler.families.wgsl.matrix import WgslMatrix
from attngen.compiler.families.wgsl.tiled import WgslSubgroup, WgslTiled
from attngen.compiler.lowering import lower
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, chosen_fields
from attngen.spec import MAX_HEAD_DIM, Spec, converts_cache, is_paged
from attngen.spec.gradients import BackwardForm
from attngen.spec.rope import switch_position

# Fastest first. The last of each target, for prefill and for decode, accepts every spec.
FAMILIES: tuple[Family, ...] = (
    *(WgslMatrix(), WgslSubgroup(), WgslTiled()),
    *(CudaScheduledWgmma(), CudaWgmma(), CudaWideWgmma()),
    *(CudaScheduledMma(), CudaMma(), CudaShortMma(), CudaShortWgmma()),
    *(CudaTuringMma(), CudaGeneral()),
    *(WgslSubgroupDecode(), WgslDecode()),
    *(CudaWideWgmmaDecode(), CudaMmaDecode(), CudaGeneralDecode()),
)
BACKWARD_FAMILIES: tuple[Family, ...] = (
    *(WgslSubgroupBackward(), WgslBackward()),
    *(CudaWgmmaBackward(), CudaMmaBackward(), CudaBackward()),
)


def families_of(backward: BackwardForm | None) -> tuple[Family, ...]:
    return BACKWARD_FAMILIES if backward else FAMILIES


def choose(
    spec: Spec, arch: Arch, wanted: Schedule, among: tuple[Family, ...] = FAMILIES
) -> tuple[Family, Plan]:
    """The first family and plan that serve `spec` on `arch` and agree with `wanted`."""
    families = {family.name: family for family in among if family.target == arch.target}
    if wanted.family is not None:
        name = checks.one_of(f"A {arch.target} schedule's family", wanted.family, families)
        families = {name: families[name]}
    else:
        families = {name: f for name, f in families.items() if f.decodes == bool(wanted.decode)}
    refusals = []
    for family in families.values():
        try:
            return family, _fitted_plan(family, spec, arch, wanted)
        except UnsupportedError as error:
            refusals.append(f"\n  {family.name}: {error}")
    raise UnsupportedError(
        f"No kernel family serves this spec with {wanted} on {arch.name}. "
        f"Change the schedule, or leave its fields out.{''.join(refusals)}"
    )


def schedule_of(family: Family, plan: Plan) -> Schedule:
    return Schedule(
        decode=family.decodes or None,
        family=family.name,
        tile_q=plan.tile_q,
        tile_kv=plan.tile_kv,
        threads=plan.threads,
        lanes=plan.lanes or None,
        stages=plan.stages or None,
        k_rotation=plan.k_rotation,
        batch_invariant=plan.batch_invariant,
    )


def _k_rotation(family: Family, spec: Spec, wanted: Schedule) -> str | None:
    if spec.rope is None or spec.rope.rotate == "q":
        return None
    # Sequences may share a page, so there is no one place for its rotated keys.
    offered = [x for x in family.k_rotations if x == "inline" or not is_paged(spec)]
    require(offered, "cannot rotate keys that lie in pages")
    # The pass before writes plain keys, beside which a kernel expects plain values.
    if converts_cache(spec) or spec.v_in_k or spec.head_dim > MAX_HEAD_DIM:
        offered = [x for x in offered if x == "inline"]
    require(offered, "cannot rotate the keys of this cache")
    choice = wanted.k_rotation or offered[0]
    require(choice in offered, f"cannot run with k_rotation={choice!r}")
    return choice


def _invariant(spec: Spec, plan: Plan) -> Plan:
    ragged = plan.ragged and plan.ragged.for_invariance(is_padded="q_lens" in spec.takes)
    return replace(plan, batch_invariant=True, ragged=ragged)


def _fitted_plan(family: Family, spec: Spec, arch: Arch, wanted: Schedule) -> Plan:
    plan = _first_plan(family, spec, arch, wanted)
    for schedule in fitting_schedules(spec, plan, wanted) if family in FAMILIES else ():
        with contextlib.suppress(UnsupportedError):
            return _first_plan(family, spec, arch, schedule)
    return plan


def _first_plan(family: Family, spec: Spec, arch: Arch, wanted: Schedule) -> Plan:
    for feature in family.needs:
        require(feature in arch.features, f"needs {feature}, which {arch.name} lacks")
    refused = lower(spec).features - family.accepts
    require(not refused, f"does not take {', '.join(sorted(refused))}")
    k_rotation = _k_rotation(family, spec, wanted)
    require(wanted.decode in (None, family.decodes), f"cannot run with decode={wanted.decode}")
    if is_invariant := bool(wanted.batch_invariant):
        require(not family.decodes, "splits keys to suit the batch, so is not batch_invariant")
        switches = spec.rope and switch_position(spec.rope)
        require(not switches, "cannot be batch_invariant: one sequence switches LongRoPE for all")
    wanted, refusal = replace(wanted, k_rotation=k_rotation, decode=None), None
    for candidate in family.candidates(spec, arch, wanted):
        numbers = {name: getattr(wanted, name) or x for name, x in chosen_fields(candidate).items()}
        try:
            tiling = replace(Tiling(**numbers), k_rotation=k_rotation)
            plan = family.plan(spec, arch, tiling)
            plan = replace(plan, k_rotation=k_rotation, decodes=family.decodes)
            if is_invariant:
                plan = _invariant(spec, plan)
            else:
                plan = family.for_mixed_batches(spec, arch, plan)
            derived = schedule_of(family, plan)
            for name, value in chosen_fields(wanted).items():
                require(getattr(derived, name) == value, f"cannot run with {name}={value}")
        except UnsupportedError as error:
            refusal = refusal or error
        else:
            return plan
    raise refusal or UnsupportedError("has no arrangement of threads for these sizes")
