"""The program of an attention kernel."""

from attngen.compiler.families import choose, schedule_of
from attngen.compiler.families.base import Family, Plan
from attngen.compiler.families.decoding import suits_decoding
from attngen.compiler.manifest.arrays import (
    call_sizes,
    rows_array,
    scale_scalars,
    table_arrays,
    vector_array,
)
from attngen.compiler.manifest.build import build_manifest
from attngen.compiler.manifest.parts import tile_count
from attngen.compiler.manifest.reports import fault_scalars, reported_faults
from attngen.compiler.passes.attention import passes_of
from attngen.compiler.passes.key_blocks import listed_keys
from attngen.compiler.passes.slices import attention_slicing
from attngen.compiler.programs.assembly import assemble
from attngen.compiler.source.header import title_lines
from attngen.compiler.source.variant import variant_code
from attngen.program import Program, Record
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.program.schedule import Schedule, chosen_fields
from attngen.spec import Spec, default_scale, is_packed, spec_record
from attngen.spec.operands import MAX_LENGTH


def build_program(
    spec: Spec,
    arch: Arch,
    wanted: Schedule,
    *,
    sliced: bool = False,
    contiguous: bool = False,
    offsets: bool = False,
) -> Program:
    family, plan = choose(spec, arch, wanted)
    description = description_of(spec, family, plan)
    if family.decodes:
        description["suits"] = suits_decoding(spec, arch)
    arrays, passes = _arrays(spec, plan), passes_of(spec, plan, arch.target)
    reported = reported_faults(spec, arch.target)
    slicing = attention_slicing(spec, plan, arch, arrays, passes)
    manifest = build_manifest(
        arch,
        description,
        sizes=call_sizes(spec),
        scalars={"scale": default_scale(spec), "q_shift": 0, "align_end": 1}
        | scale_scalars(spec)
        | fault_scalars(reported),
        derived={"q_tiles": tile_count(spec, "q_len", plan.tile_q)},
        conditions=call_conditions(spec),
        arrays=arrays,
        passes=passes,
        slicing=slicing,
        sliced=sliced,
        offsets=offsets,
    )
    # Sizes cost a prefill workgroup a few divisions. One that streams is too brief for that.
    is_given_sizes = arch.target == "cuda" or plan.split or plan.stream
    return assemble(
        plan.template or family.template,
        manifest,
        title_lines(spec, arch, family, manifest, contiguous=contiguous),
        contiguous=contiguous,
        worked_out=() if is_given_sizes else ("q_tiles", *passes[-1].sizes),
        known=_known_of_tiles(spec, sliced=sliced),
        beside=passes + (slicing.further_passes(sliced=sliced) if slicing else []),
        plan=plan,
        variant=variant_code(spec, plan, arch.target),
        faults=reported,
    )


def description_of(spec: Spec, family: Family, plan: Plan) -> Record:
    return {
        "spec": spec_record(spec),
        "schedule": chosen_fields(schedule_of(family, plan)),
        "requires": {
            "features": list(plan.features),
            "shared_bytes": plan.shared_bytes,
            "subgroup_size": plan.subgroup_size,
            **({"matrix_size": plan.matrix_size} if plan.matrix_size else {}),
            **({"matrix_type": plan.matrix_type} if plan.matrix_type != "f16" else {}),
        },
    }


def _known_of_tiles(spec: Spec, *, sliced: bool) -> dict[str, str]:
    facts = (
        ("tile.array_batch", "tile.b", not is_packed(spec)),
        ("tile.kv_head", "tile.h", spec.q_heads_per_kv == 1),
        ("tile.kv_start", "0", "cu_seqlens_kv" not in spec.takes),
        ("tile.first_key", "0", not sliced),
    )
    return {field: value for field, value, holds in facts if holds}


def _arrays(spec: Spec, plan: Plan) -> list[Record]:
    roles = dict.fromkeys("qk" if spec.v_in_k else "qkv", "input") | {"out": "output"}
    arrays = [rows_array(spec, name, role, plan.alignments[name]) for name, role in roles.items()]
    if "lse" in spec.takes:
        arrays.append(vector_array(spec, "lse", "output"))
    return [*arrays, *table_arrays(spec)]


def call_conditions(spec: Spec) -> list[tuple[Formula, str]]:
    conditions: list[tuple[Formula, str]] = [
        (["<=", ["max", "q_len", "kv_len"], MAX_LENGTH], f"lengths must not exceed {MAX_LENGTH}")
    ]
    if (group := spec.q_heads_per_kv) > 1:
        whole_groups: Formula = ["==", ["%", "heads", group], 0]
        conditions.append((whole_groups, f"heads must be a multiple of {group}"))
    if spec.block_size:
        fit: Formula = ["<=", listed_keys(spec), MAX_LENGTH]
        conditions.append((fit, f"a list of key_blocks must not exceed {MAX_LENGTH} keys"))
    return conditions
