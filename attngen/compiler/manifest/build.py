"""Build the manifest: all that a host needs to launch a program. See docs/manifest.md."""

from collections.abc import Iterable

from attngen.base import dtypes
from attngen.base.errors import InputError
from attngen.compiler.manifest.bindings import cuda_bindings, wgsl_bindings
from attngen.compiler.manifest.contract import completed
from attngen.compiler.manifest.parts import Pass, Slicing, Survey
from attngen.program import MANIFEST_SCHEMA, Record
from attngen.program.arch import Arch
from attngen.program.formula import Formula, replaced

# WebGPU's limit on an axis of the grid; more work folds into a second axis.
GRID_WIDTH = 65535
_MOST_BLOCKS = 2**31 - 2**17


def build_manifest(
    arch: Arch,
    description: Record,
    *,
    sizes: list[str],
    scalars: Record,
    derived: dict[str, Formula],
    conditions: list[tuple[Formula, str]],
    arrays: list[Record],
    passes: list[Pass],
    slicing: Slicing | None,
    sliced: bool,
    offsets: bool,
) -> Record:
    """`description` says what the program is, and holds its "requires".

    It lists every parameter and binding that the source might read. `trimmed` completes it.
    """
    if sliced and not slicing:
        raise InputError("Only WGSL runs in slices: a CUDA kernel takes any size. Leave it out.")
    if offsets:
        if arch.target != "wgsl":
            raise InputError("Only WGSL needs offsets: CUDA takes pointers. Leave it out.")
        arrays = [array | {"offset_step": _offset_step(array)} for array in arrays]
        scalars = scalars | {f"{array['name']}_base": 0 for array in arrays}
    scratch = [array for launch in passes for array in launch.scratch]
    derived = derived | {name: size for launch in passes for name, size in launch.sizes.items()}
    preconditions = _preconditions(conditions)
    further = slicing.further_passes(sliced=sliced) if slicing else []
    if slicing:
        survey = slicing.survey
        waiver = {"waived": survey.when} if survey and slicing.waives else {}
        preconditions += [x | waiver for x in _preconditions(slicing.conditions)]
        whole = slicing.whole
        if survey and sliced:
            derived |= {name: x for launch in survey.passes for name, x in launch.sizes.items()}
            whole = whole | survey.findings
        renames = slicing.renames if sliced else []
        bases = {f"{name}_base": 0 for name in slicing.windows if not offsets}
        derived = bases | whole | {n: replaced(x, renames) for n, x in derived.items()}
        scratch = [x | {"shape": [replaced(n, renames) for n in x["shape"]]} for x in scratch]
    derived = {name: x for launch in passes for name, x in launch.whole_sizes.items()} | derived
    arrays = arrays + scratch
    preconditions += _preconditions(
        (["<=", size, _MOST_BLOCKS], f"{size} must fit in 31 bits")
        for launch in passes
        for size in (launch.count, *launch.indexed)
    )
    bind = cuda_bindings if arch.target == "cuda" else wgsl_bindings
    # Bindings are numbered from the last pass back, and those of slices should follow the rest.
    bindings, types = bind(arch, arrays, further + passes)
    launches = [_launch(arch, *pair) for pair in zip(further + passes, bindings, strict=True)]
    manifest = {
        "schema": MANIFEST_SCHEMA,
        "target": arch.target,
        **description,
        "sizes": sizes,
        "scalars": scalars,
        "derived": derived,
        "preconditions": preconditions,
        "arrays": arrays,
        "params": _params(arch, types, arrays, [*sizes, *derived], scalars),
        "passes": launches[len(further) :],
    }
    manifest = completed(manifest)
    if slicing and sliced:
        return manifest | {"sliced": True, "slices": _slices(slicing, launches[: len(further)])}
    return manifest | ({"work": slicing.work} if slicing else {})


def _preconditions(conditions: Iterable[tuple[Formula, str]]) -> list[Record]:
    return [{"holds": holds, "message": message} for holds, message in conditions]


def _offset_step(array: Record) -> int:
    """An array with no strides may be written a word at a time."""
    step: int = array.get("alignment", dtypes.itemsize(array["dtype"]) if "strides" in array else 4)
    return step


def _slices(slicing: Slicing, launches: list[Record]) -> Record:
    sizes = {name: size for launch in slicing.passes for name, size in launch.sizes.items()}
    own, survey = len(slicing.passes), slicing.survey
    return {
        "work": slicing.work,
        "derived": slicing.derived,
        "count": slicing.count,
        "each": slicing.each | sizes,
        "windows": slicing.windows,
        "redirects": list(slicing.redirects),
        "arrays": [array for launch in slicing.passes for array in launch.scratch],
        "passes": launches[:own],
        **({"survey": _survey(survey, launches[own:])} if survey else {}),
    }


def _survey(survey: Survey, launches: list[Record]) -> Record:
    return {
        "when": survey.when,
        "array": survey.array,
        "passes": launches,
        "findings": list(survey.findings),
        "holds": survey.holds,
    }


def _launch(arch: Arch, launch: Pass, bindings: list[Record]) -> Record:
    count = launch.count
    grid: list[Formula] = [count, 1, 1]
    if arch.target == "wgsl":
        grid = [["min", count, GRID_WIDTH], ["ceil_div", count, GRID_WIDTH], 1]
    elif launch.persistent:
        grid = [["min", count, "multiprocessors"], 1, 1]
    return {
        "entry": launch.entry,
        "block": [launch.threads, 1, 1],
        "grid": grid,
        "dynamic_shared": launch.dynamic_shared,
        "bindings": bindings,
    }


def _params(
    arch: Arch, types: dict[str, str], arrays: list[Record], sizes: list[str], scalars: Record
) -> Record:
    for array in arrays:
        has_rows = "alignment" in array
        if "strides" in array:
            names = array["strides"] if has_rows else array["shape"] + array["strides"]
            kind = "i64" if has_rows and arch.target == "cuda" else "i32"
            types |= {name: kind for name in names if isinstance(name, str)}
    types |= {name: "i32" for name in sizes if name not in types}
    types |= {name: "f32" if isinstance(x, float) else "i32" for name, x in scalars.items()}
    types |= {"fault_address": "i64"} if "fault_address" in scalars else {}
    return {"fields": [{"name": name, "type": kind} for name, kind in types.items()]}
