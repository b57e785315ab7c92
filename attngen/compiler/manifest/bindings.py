"""How a program's arrays reach its passes.

Each function gives every pass's bindings, and the parameters that those bindings add.
"""

from attngen.compiler.families.base import require
from attngen.compiler.manifest.arrays import row_strides
from attngen.compiler.manifest.parts import Pass, product
from attngen.program import Record
from attngen.program.arch import Arch
from attngen.program.formula import Formula

Bindings = tuple[list[list[Record]], dict[str, str]]


def cuda_bindings(arch: Arch, arrays: list[Record], passes: list[Pass]) -> Bindings:
    by_name = {array["name"]: array for array in arrays}
    bindings = [
        [
            {"kind": "params"},
            *(_tensor_map(by_name[n], *box) for n, box in p.tensor_map_boxes.items()),
        ]
        for p in passes
    ]
    return bindings, dict.fromkeys(by_name, "pointer")


def _tensor_map(array: Record, rows: int, columns: int) -> Record:
    """Axes run from the innermost out, as cuTensorMapEncodeTiled takes them."""
    shape, names = array["shape"], row_strides(array["name"])
    axes: list[tuple[Formula, Formula]]
    if "strides" in array:
        axes = [(shape[array["strides"].index(name)], name) for name in names[::-1]]
    else:
        axes = [(shape[axis], product(*shape[axis + 1 :])) for axis in (2, 1, 0)]
    return {
        "kind": "tensor_map",
        "array": array["name"],
        "element_bytes": 2,
        "sizes": [shape[-1], *(["max", size, 1] for size, _ in axes)],
        "byte_strides": [["*", stride, 2] for _, stride in axes],
        "box": [columns, rows, 1, 1],
        "swizzle_bytes": 2 * columns,
    }


def pooled_tables(arch: Arch, arrays: list[Record], passes: list[Pass]) -> list[str]:
    """When bindings run out, the last one holds all the remaining tables end to end."""
    tables = _tables(arrays, passes)
    room = arch.storage_buffers - max(len(p.reads) + len(p.writes) for p in passes)
    require(room >= min(len(tables), 1), f"{arch.name} has too few storage buffers")
    return tables[room - 1 :] if len(tables) > room else []


def wgsl_bindings(arch: Arch, arrays: list[Record], passes: list[Pass]) -> Bindings:
    tables, pooled = _tables(arrays, passes), pooled_tables(arch, arrays, passes)
    groups = {name: [name] for name in tables if name not in pooled}
    groups |= {"tables": pooled} if pooled else {}
    read = {name for p in passes for name in p.reads}
    numbers: dict[str, int] = {}

    def storage(name: str, access: str, members: list[str]) -> Record:
        index = numbers.setdefault(name, len(numbers) + 1)
        return {
            "kind": "storage",
            "binding": index,
            "name": name,
            "access": access,
            "arrays": members,
        }

    # What one pass writes and another reads has two bindings. Tint holds any loop that a writable
    # array steers to be non-uniform, and would reject the barriers inside.
    bindings = [
        [
            {"kind": "params", "binding": 0, "name": "p"},
            *(storage(name, "read", [name]) for name in p.reads),
            *(storage(f"new_{n}" if n in read else n, "read_write", [n]) for n in p.writes),
            *(storage(name, "read", members) for name, members in groups.items()),
        ]
        for p in reversed(passes)
    ]
    return bindings[::-1], {f"{name}_start": "i32" for name in pooled}


def _tables(arrays: list[Record], passes: list[Pass]) -> list[str]:
    named = {name for p in passes for name in (*p.reads, *p.writes)}
    return [array["name"] for array in arrays if array["name"] not in named]
