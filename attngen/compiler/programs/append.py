"""The program that writes new tokens into a KV cache."""

import math

from attngen.base import dtypes
from attngen.base.errors import InputError
from attngen.compiler.families.base import ceil_div
from attngen.compiler.families.cuda.storage import element_alignments
from attngen.compiler.families.wgsl.storage import cache_alignment, row_alignment, storage_of
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.arrays import (
    call_sizes,
    rows_array,
    scale_scalars,
    shape_of,
    table_arrays,
)
from attngen.compiler.manifest.boxes import Box, reaches_into
from attngen.compiler.manifest.build import build_manifest
from attngen.compiler.manifest.parts import SMALL_PASS_THREADS, Pass, array_batch
from attngen.compiler.manifest.reports import fault_scalars, reported_faults
from attngen.compiler.programs.assembly import assemble
from attngen.compiler.source.rope import rope_code
from attngen.compiler.source.variant import cache_code
from attngen.program import Program, Record
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.spec import Spec, cache_type, spec_record, value_dim
from attngen.spec.caches import require_computable_scales
from attngen.spec.operands import MAX_LENGTH, axes_of

# To convert a row, CUDA gives it a warp, and WGSL a thread for each block of columns.
_WARP = _BLOCK = 32


def build_append_program(
    spec: Spec,
    arch: Arch,
    *,
    aligned: bool,
    sliced: bool = False,
    contiguous: bool = False,
    offsets: bool = False,
    compute_scales: bool = False,
) -> Program:
    """`aligned` says that CUDA may move up to 16 bytes at a time."""
    size, cache = dtypes.itemsize(spec.dtype), cache_code(spec)
    dims = {"k": spec.head_dim} | ({} if spec.v_in_k else {"v": value_dim(spec)})
    run = math.gcd(16 // size if aligned and not cache else 1, *dims.values())
    written = tuple(f"{x}_scale" for x in dims if compute_scales)
    if compute_scales:
        require_computable_scales(cache_type(spec).name)
        if missing := [name for name in written if name not in spec.takes]:
            raise InputError(f"compute_scales writes to {missing[0]}. Add it to the spec's takes.")
    if rope := rope_code(spec, run):
        run = rope.run
    if arch.target == "cuda":
        # A thread that rotates moves two runs.
        copies = (sum(dims.values()) - (rope.pairs if rope else 0)) // run
        parts = _WARP * len(dims) if cache else copies
        of_new = dict.fromkeys(dims, run * size)
        of_cache = element_alignments(spec) if cache else of_new
    else:
        parts = sum(ceil_div(dim, _BLOCK if cache else 4) for dim in dims.values())
        of_new = {name: row_alignment(spec.dtype, dim) for name, dim in dims.items()}
        of_cache = {name: cache_alignment(spec, dim) for name, dim in dims.items()}

    arrays = [rows_array(spec, f"{x}_cache", "updated", of_cache[x]) for x in dims]
    arrays += [rows_array(spec, f"{x}_new", "input", of_new[x]) for x in dims]
    # Only the device knows where a token goes, so every slice of the caches sees every token.
    box = Box(reaches=[*reaches_into(arrays, spec.takes)], batch=array_batch(spec))
    tables, storage = list(lower(spec).tables.values()), storage_of(spec.dtype, arch)
    features = ["shader-f16"] * (storage == "f16")
    items: Formula = ["*", array_batch(spec), "heads", "q_len", parts]
    reported = reported_faults(spec, arch.target, appends=True)
    manifest = build_manifest(
        arch,
        {
            "spec": spec_record(spec),
            "requires": dict(features=features, shared_bytes=0, subgroup_size=0),
        },
        sizes=call_sizes(spec),
        scalars=({} if written else scale_scalars(spec)) | fault_scalars(reported),
        derived={},
        conditions=[
            (["<=", "kv_len", MAX_LENGTH], f"the capacity must not exceed {MAX_LENGTH}"),
            (["<=", "items", 2**30], "the new tokens must be fewer"),
        ],
        arrays=[*arrays, *(_as_written(spec, x, written) for x in table_arrays(spec))],
        passes=[
            Pass(
                entry="append",
                count="append_count",
                sizes={"items": items, "append_count": ["ceil_div", "items", SMALL_PASS_THREADS]},
                reads=tuple(f"{x}_new" for x in dims),
                writes=(*(f"{x}_cache" for x in dims), *written),
            )
        ],
        slicing=box.slicing() if arch.target == "wgsl" else None,
        sliced=sliced,
        offsets=offsets,
    )
    variant: Record = dict(dtype=spec.dtype, head_dim=dims["k"], takes=spec.takes, cache=cache)
    variant |= dict(v_head_dim=dims.get("v", 0), v_in_k=spec.v_in_k, computes_scales=compute_scales)
    helpers = ("precise_divide",) * (arch.target == "wgsl")
    return assemble(
        "cuda/append.cu.jinja" if arch.target == "cuda" else "wgsl/append.wgsl.jinja",
        manifest,
        ["Appends new keys and values to a cache. Generated by attngen."],
        contiguous=contiguous,
        variant=variant | dict(tables=tables, rope=rope, helpers=helpers),
        faults=reported,
        storage=storage,
        run=run,
    )


def _as_written(spec: Spec, table: Record, written: tuple[str, ...]) -> Record:
    if table["name"] not in written:
        return table
    shape = shape_of(spec, axes_of(table["name"], spec.takes, spec.layout))
    return table | {"role": "updated", "default_shape": shape}
