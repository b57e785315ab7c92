"""A manifest's records of the caller's arrays, as spec/operands.py declares them."""

from collections.abc import Iterator

from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import array_record, kv_heads
from attngen.program import Record
from attngen.program.formula import Formula
from attngen.spec import Spec, cache_type, is_paged, value_dim
from attngen.spec.operands import CACHES, SCALES, Axes, axes_of


def call_sizes(spec: Spec) -> list[str]:
    return ["batch", "heads", "q_len", "kv_len", *("pages", "page_size") * is_paged(spec)]


def shape_of(spec: Spec, axes: Axes) -> list[Formula]:
    sizes: dict[str, Formula] = {
        "one": 1,
        "boundaries": ["+", "batch", 1],
        "kv_heads": kv_heads(spec),
        "head_dim": spec.head_dim,
        "v_head_dim": value_dim(spec),
    }
    return [sizes.get(axis, axis) for axis in axes]


def row_strides(name: str) -> list[str]:
    return [f"{name}_{axis}_stride" for axis in ("batch", "head", "row")]


def rows_array(spec: Spec, name: str, role: str, alignment: int) -> Record:
    """An array of heads' rows, such as q."""
    strides = dict(zip(axes_of(name, spec.takes), [*row_strides(name), 1], strict=True))
    axes = axes_of(name, spec.takes, spec.layout)
    record = array_record(name, role, spec.dtype, shape_of(spec, axes))
    if name in CACHES:
        kind, (*outer, dim) = cache_type(spec), record["shape"]
        record |= {"dtype": kind.array_dtype, "shape": [*outer, kind.width(dim)]}
    return record | {"strides": [strides[axis] for axis in axes], "alignment": alignment}


def vector_array(spec: Spec, name: str, role: str) -> Record:
    """One float for each row or head, such as lse."""
    return array_record(name, role, "float32", shape_of(spec, axes_of(name, spec.takes)))


def scale_scalars(spec: Spec) -> dict[str, float]:
    """Each multiplies every element of its array."""
    return {f"{name}_factor": 1.0 for name in SCALES if name in spec.takes}


def table_arrays(spec: Spec) -> Iterator[Record]:
    for table in lower(spec).tables.values():
        record: Record = {"name": table.name, "role": "input", "dtype": table.dtype}
        if table.strided:
            axes = range(table.rank)
            yield record | dict(shape=[*map(table.size, axes)], strides=[*map(table.stride, axes)])
        else:
            yield record | dict(shape=shape_of(spec, table.axes))
