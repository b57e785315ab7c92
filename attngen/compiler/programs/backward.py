"""The program that gives the gradients of attention."""

from collections.abc import Iterable

from attngen.base.errors import UnsupportedError
from attngen.compiler.families import BACKWARD_FAMILIES, choose
from attngen.compiler.families.base import Plan
from attngen.compiler.families.cuda.backward import CudaMmaBackward
from attngen.compiler.manifest.arrays import call_sizes, rows_array, table_arrays, vector_array
from attngen.compiler.manifest.build import build_manifest
from attngen.compiler.manifest.parts import QUERIES_END, array_record, product
from attngen.compiler.passes import backward as passes
from attngen.compiler.passes.backward_mma import (
    may_have_huge_scores,
    summary_needs,
    tensor_core_stages,
)
from attngen.compiler.passes.marking import marking
from attngen.compiler.programs.assembly import assemble
from attngen.compiler.programs.attention import call_conditions, description_of
from attngen.compiler.source.backward import backward_code
from attngen.compiler.source.header import backward_title_lines
from attngen.program import Program, Record
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, default_scale, is_packed
from attngen.spec.gradients import differentiated, table_gradients

_MOST_ELEMENTS = 2**31 - 2**10


def build_backward_program(
    spec: Spec,
    arch: Arch,
    wrt: Iterable[str] = (),
    *,
    schedule: Schedule | None = None,
    deterministic: bool = False,
    sliced: bool = False,
    contiguous: bool = False,
    offsets: bool = False,
) -> Program:
    """A spec that takes "lse" gives a program that takes grad_lse.

    `deterministic` fixes the order of the sums for q. Only tensor cores have another form.
    """
    if offsets:
        raise UnsupportedError("The backward kernel has no form with offsets. Leave it out.")
    wanted = differentiated(spec, wrt := sorted(set(wrt)))
    family, plan = choose(spec, arch, schedule or Schedule(), BACKWARD_FAMILIES)
    tables = table_gradients(spec, wanted)
    variant = backward_code(spec, arch.target, tables, passes.mask_trees(spec, arch, plan))
    summed = {name: bool(code.results) for name, code in variant.lookups.items()}
    stages = passes.stages_of(spec, arch, plan, summed, sinks="sinks" in wanted, sliced=sliced)
    # Before any pass that reads the mask.
    stages.opening[:0] = marks = marking(spec, arch.target)
    if isinstance(family, CudaMmaBackward):
        stages = tensor_core_stages(spec, plan, stages, deterministic=deterministic)
    arrays, sizes = _arrays(spec, plan, sinks="sinks" in wanted), call_sizes(spec)
    derived, conditions = passes.backward_sizes(spec, plan), call_conditions(spec)
    for table in tables.values():
        shape, elements = [*map(table.size, range(table.rank))], f"elements_of_{table.name}"
        arrays.append(array_record(table.name, "output", "float32", shape))
        sizes += shape
        derived |= {table.stride(axis): product(*shape[axis + 1 :]) for axis in range(table.rank)}
        derived[elements] = product(*shape)
        conditions.append(
            (["<=", elements, _MOST_ELEMENTS], f"{table.name} must have under 2**31 elements")
        )
    slicing = None
    if arch.target == "wgsl":
        derived["q_end"] = QUERIES_END
        slicing = passes.backward_slicing(spec, arch, plan, stages)
    manifest = build_manifest(
        arch,
        description_of(spec, family, plan),
        sizes=sizes,
        scalars={"scale": default_scale(spec), "q_shift": 0, "align_end": 1},
        derived=derived,
        conditions=conditions,
        arrays=arrays,
        passes=[launch for stage in stages for launch in stage],
        slicing=slicing,
        sliced=sliced,
        offsets=offsets,
    )
    known = {} if is_packed(spec) else {"array_batch": "tile.b", "q_start": "0", "kv_start": "0"}
    flags = [f"--wrt {name}" for name in wrt] + ["--deterministic"] * deterministic
    return assemble(
        family.template,
        manifest,
        backward_title_lines(spec, arch, family, manifest, flags, contiguous=contiguous),
        contiguous=contiguous,
        known={f"tile.{field}": value for field, value in known.items()},
        beside=marks + (slicing.further_passes(sliced=sliced) if slicing else []),
        key_passes=passes.key_passes(spec, arch),
        plan=plan,
        variant=variant,
        has_lists={side: bool(summary_needs(spec, plan, side)) for side in ("q", "kv")},
        deterministic=deterministic,
        settles=may_have_huge_scores(spec),
        sink_gradients="sinks" in wanted,
    )


def _arrays(spec: Spec, plan: Plan, *, sinks: bool) -> list[Record]:
    def rows(role: str, *names: str) -> list[Record]:
        return [rows_array(spec, x, role, plan.alignments[x.removeprefix("grad_")]) for x in names]

    return [
        *rows("input", "q", "k", "v", "out", "grad_out"),
        vector_array(spec, "lse", "input"),
        *[vector_array(spec, "grad_lse", "input")] * ("lse" in spec.takes),
        *table_arrays(spec),
        *rows("output", "grad_q", "grad_k", "grad_v"),
        *[vector_array(spec, "grad_sinks", "output")] * sinks,
    ]
