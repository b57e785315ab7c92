"""How a kernel's arrays reach it. Each function fills in the passes' bindings, and returns the
parameters that those bindings add."""

from attngen.arch import Arch
from attngen.families.base import Plan, require
from attngen.lowering import lower
from attngen.program import Record
from attngen.spec import Spec


def cuda_bindings(
    spec: Spec, arch: Arch, plan: Plan, arrays: list[Record], passes: list[Record]
) -> dict[str, str]:
    by_name = {array["name"]: array for array in arrays}
    for launch in passes:
        launch["bindings"] = [{"kind": "params"}]
    for name, rows in plan.tensor_map_rows.items():
        passes[-1]["bindings"].append(_tensor_map(by_name[name], rows))
    return {name: "pointer" for name in by_name if name not in plan.tensor_map_rows}


def _tensor_map(array: Record, rows: int) -> Record:
    """Axes run from the innermost out, as cuTensorMapEncodeTiled takes them."""
    strides = [f"{array['name']}_{axis}_stride" for axis in ("row", "head", "batch")]
    sizes = [array["shape"][array["strides"].index(stride)] for stride in strides]
    return {
        "kind": "tensor_map",
        "array": array["name"],
        "element_bytes": 2,
        "sizes": [array["shape"][-1], *(["max", size, 1] for size in sizes)],
        "byte_strides": [["*", stride, 2] for stride in strides],
        "box": [64, rows, 1, 1],
        "swizzle_bytes": 128,
    }


def wgsl_bindings(
    spec: Spec, arch: Arch, plan: Plan, arrays: list[Record], passes: list[Record]
) -> dict[str, str]:
    tables = list(lower(spec).tables)
    room = arch.storage_buffers - (len(arrays) - len(tables))
    require(room >= min(len(tables), 1), f"{arch.name} has too few storage buffers")
    # When bindings run out, the last one holds all the remaining tables end to end.
    pooled = tables[room - 1 :] if len(tables) > room else []
    groups = [(a["name"], [a["name"]], a["role"]) for a in arrays if a["name"] not in pooled]
    if pooled:
        groups.append(("tables", pooled, "input"))
    bindings: list[Record] = [{"kind": "params", "binding": 0, "name": "p"}]
    for name, members, role in groups:
        # The attention pass may not see the summary as writable: Tint would then hold the loop
        # that it steers to be non-uniform, and reject the barriers inside.
        access = "read_write" if role == "output" else "read"
        bindings.append(_storage(len(bindings), name, access, members))
    passes[-1]["bindings"] = bindings
    if len(passes) > 1:
        read = [b for b in bindings[1:] if b["arrays"][0] in tables]
        written = _storage(len(bindings), "new_summary", "read_write", ["summary"])
        passes[0]["bindings"] = [bindings[0], *read, written]
    return {f"{name}_start": "i32" for name in pooled}


def _storage(index: int, name: str, access: str, arrays: list[str]) -> Record:
    return {"kind": "storage", "binding": index, "name": name, "access": access, "arrays": arrays}
