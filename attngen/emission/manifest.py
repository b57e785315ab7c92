"""Build the manifest: all that a host needs to launch a kernel. See docs/manifest.md."""

from attngen import dtypes
from attngen.arch import Arch
from attngen.emission.bindings import cuda_bindings, wgsl_bindings
from attngen.emission.summary import summary_array, summary_sizes, summary_threads
from attngen.families.base import Plan
from attngen.formula import Formula
from attngen.lowering import MAX_LENGTH, Table, lower
from attngen.program import MANIFEST_SCHEMA, Record
from attngen.schedule import Schedule, chosen_fields
from attngen.spec import Spec, default_scale, is_packed, spec_record, value_dim

# WebGPU's limit on an axis of the grid; more work folds into a second axis.
GRID_WIDTH = 65535
_MOST_BLOCKS = 2**31 - 2**17
# Heads run together in groups whose K and V take about this much of the L2 cache.
_CACHE_BYTES = 16 * 2**20
_PARAM_BYTES = {"i32": 4, "f32": 4, "i64": 8, "pointer": 8}


def build_manifest(spec: Spec, arch: Arch, plan: Plan, schedule: Schedule) -> Record:
    summarised = lower(spec).bounds.opaque
    arrays = _arrays(spec, plan) + ([summary_array()] if summarised else [])
    derived = _work_sizes(spec, plan) | (summary_sizes(spec, plan) if summarised else {})
    scalars: Record = {"scale": default_scale(spec)}
    if "q_offset" not in spec.takes:
        scalars["q_offset"] = 0
    scalars["align_end"] = 1
    passes = [_pass("attention", arch, plan.threads, "work_count", plan)]
    if summarised:
        passes.insert(0, _pass("summarise_mask", arch, summary_threads(plan), "summary_count"))
    bind = cuda_bindings if arch.target == "cuda" else wgsl_bindings
    extra_params = bind(spec, arch, plan, arrays, passes)
    return {
        "schema": MANIFEST_SCHEMA,
        "target": arch.target,
        "spec": spec_record(spec),
        "schedule": chosen_fields(schedule),
        "requires": {
            "features": list(plan.features),
            "shared_bytes": plan.shared_bytes,
            "subgroup_size": plan.subgroup_size,
        },
        "sizes": ["batch", "heads", "q_len", "kv_len"],
        "scalars": scalars,
        "derived": derived,
        "preconditions": _preconditions(spec, [name for name in derived if "count" in name]),
        "arrays": arrays,
        "params": _params(arch, extra_params, arrays, scalars, derived),
        "passes": passes,
    }


def _arrays(spec: Spec, plan: Plan) -> list[Record]:
    batch: Formula = 1 if is_packed(spec) else "batch"
    kv_heads: Formula = (
        "heads" if spec.q_heads_per_kv == 1 else ["//", "heads", spec.q_heads_per_kv]
    )
    order = (0, 1, 2, 3) if spec.layout == "bhsd" else (0, 2, 1, 3)

    def tensor(name: str, heads: Formula, length: str, dim: int) -> Record:
        shape = [batch, heads, length, dim]
        strides = [f"{name}_batch_stride", f"{name}_head_stride", f"{name}_row_stride", 1]
        return {
            "name": name,
            "role": "output" if name == "out" else "input",
            "dtype": spec.dtype,
            "shape": [shape[axis] for axis in order],
            "strides": [strides[axis] for axis in order],
            "alignment": plan.alignments[name],
        }

    arrays = [
        tensor("q", "heads", "q_len", spec.head_dim),
        tensor("k", kv_heads, "kv_len", spec.head_dim),
        tensor("v", kv_heads, "kv_len", value_dim(spec)),
        tensor("out", "heads", "q_len", value_dim(spec)),
    ]
    if "lse" in spec.takes:
        shape = [batch, "heads", "q_len"]
        arrays.append({"name": "lse", "role": "output", "dtype": "float32", "shape": shape})
    arrays += map(_table_array, lower(spec).tables.values())
    if plan.persistent:
        arrays.append(
            {"name": "work_counter", "role": "zeroed_scratch", "dtype": "int32", "shape": [1]}
        )
    return arrays


def _table_array(table: Table) -> Record:
    record: Record = {"name": table.name, "role": "input", "dtype": table.dtype}
    if table.strided:
        axes = range(table.rank)
        return record | {"shape": [*map(table.size, axes)], "strides": [*map(table.stride, axes)]}
    if table.name.startswith("cu_seqlens"):
        return record | {"shape": [["+", "batch", 1]]}
    return record | {"shape": ["heads" if table.name == "sinks" else "batch"]}


def _work_sizes(spec: Spec, plan: Plan) -> dict[str, Formula]:
    key_bytes = (spec.head_dim + value_dim(spec)) * dtypes.itemsize(spec.dtype)
    cached_kv_heads: Formula = ["max", 1, ["//", _CACHE_BYTES // key_bytes, ["max", "kv_len", 1]]]
    packed = is_packed(spec)
    return {
        # Packed sequences start anywhere, so each may need one tile more. So may the padding.
        "q_tiles": ["+", ["//", "q_len", plan.tile_q], "batch", 1]
        if packed
        else ["ceil_div", "q_len", plan.tile_q],
        "all_heads": "heads" if packed else ["*", "batch", "heads"],
        "work_count": ["*", "all_heads", "q_tiles"],
        "head_groups": ["ceil_div", "all_heads", ["*", cached_kv_heads, spec.q_heads_per_kv]],
        "group_heads": ["ceil_div", "all_heads", ["max", "head_groups", 1]],
    }


def _preconditions(spec: Spec, counts: list[str]) -> list[Record]:
    conditions: list[tuple[Formula, str]] = [
        (["<=", ["max", "q_len", "kv_len"], MAX_LENGTH], f"lengths must not exceed {MAX_LENGTH}"),
        *((["<=", name, _MOST_BLOCKS], f"{name} must fit in 31 bits") for name in counts),
    ]
    if (group := spec.q_heads_per_kv) > 1:
        conditions.append(
            (["==", ["%", "heads", group], 0], f"heads must be a multiple of {group}")
        )
    return [{"holds": formula, "message": message} for formula, message in conditions]


def _pass(entry: str, arch: Arch, threads: int, count: str, plan: Plan | None = None) -> Record:
    grid: list[Formula] = [count, 1, 1]
    if arch.target == "wgsl":
        grid = [["min", count, GRID_WIDTH], ["ceil_div", count, GRID_WIDTH], 1]
    elif plan and plan.persistent:
        grid = [["min", count, "multiprocessors"], 1, 1]
    dynamic_bytes = plan.shared_bytes if plan and plan.dynamic_shared else 0
    return {"entry": entry, "block": [threads, 1, 1], "grid": grid, "dynamic_shared": dynamic_bytes}


def _params(
    arch: Arch, types: dict[str, str], arrays: list[Record], scalars: Record, derived: Record
) -> Record:
    for array in arrays:
        is_tensor = "alignment" in array
        if "strides" in array:
            names = array["strides"] if is_tensor else array["shape"] + array["strides"]
            kind = "i64" if is_tensor and arch.target == "cuda" else "i32"
            types |= {name: kind for name in names if isinstance(name, str)}
    sizes = ["batch", "heads", "q_len", "kv_len", *derived, *scalars]
    types |= {name: "f32" if name == "scale" else "i32" for name in sizes if name != "head_groups"}
    fields, offset = [], 0
    # Widest first, so that no field needs padding before it.
    for name, kind in sorted(types.items(), key=lambda item: -_PARAM_BYTES[item[1]]):
        fields.append({"name": name, "type": kind, "offset": offset})
        offset += _PARAM_BYTES[kind]
    rounding = 8 if arch.target == "cuda" else 16
    return {"bytes": offset + -offset % rounding, "fields": fields}
