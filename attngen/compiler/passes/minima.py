"""The passes that let bounds see into what a mask reads by row or by key.

They put the least values of its terms in binary trees. See templates/cuda/lib/minima.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from attngen.compiler.key_marks import for_bounds, mark_arrays
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import Pass, product, scratch
from attngen.expr.distances import key_distances
from attngen.expr.node import Node
from attngen.expr.table_bounds import TableBounds, table_bounds
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed
from attngen.spec.pairs import ROW_OFFSET, VALID_KEYS

# A workgroup measures so many leaves.
_GROUP_LEAVES = 16
# Trying the pairs of a narrower band costs less than a pass that measures the keys.
_MEASURED_BAND = 2048


@dataclass(frozen=True)
class Trees:
    """One for each sequence and head whose terms differ."""

    side: str
    """"key" or "row"."""
    terms: dict[Node, Node]
    leaf: int
    """The keys or rows under one."""
    array: str
    start: str | None = None
    """The size of what lies before them in the array."""
    is_optional: bool = False
    """Whether a call may leave them unmeasured."""

    @property
    def axes(self) -> frozenset[str]:
        reads = frozenset().union(*(term.reads for term in self.terms.values()))
        # A row's position depends on its sequence.
        return reads & {"b", "h"} | ({"b"} if self.side == "row" else set())

    @property
    def size(self) -> str:
        return f"{self.side}_minima_size"


def measures_keys(spec: Spec) -> bool:
    band = key_distances(lower(spec).mask)
    # Packed sequences each count their keys from 0, and have few.
    return not is_packed(spec) and (band is None or band[1] - band[0] > _MEASURED_BAND)


@lru_cache(maxsize=256)
def measured_bounds(spec: Spec) -> TableBounds:
    measures = measures_keys(spec)

    def is_measurable(term: Node) -> bool:
        is_of_any_sequence = term.reads.isdisjoint((ROW_OFFSET.value, VALID_KEYS.value))
        return "kv_idx" not in term.reads or (measures and is_of_any_sequence)

    return table_bounds(for_bounds(lower(spec).mask), is_measurable)


def measuring(
    spec: Spec, sides: list[Trees], wanted: Formula = 1, joined: Formula = 1
) -> list[Pass]:
    """Only calls that are `joined` get the nodes above a workgroup's leaves."""
    passes = [x for trees in sides for x in _measuring(spec, trees, wanted, joined)]
    if sides:
        size: Formula = ["+", *(x.size for x in sides)] if sides[1:] else sides[0].size
        passes[-1] = replace(passes[-1], scratch=(scratch(sides[0].array, size),))
    return passes


def _measuring(spec: Spec, trees: Trees, wanted: Formula, joined: Formula) -> list[Pass]:
    side, length = trees.side, "kv_len" if trees.side == "key" else "q_len"
    heads, groups, count = (f"{side}_{x}" for x in ("trees", "groups", "measure_count"))
    measure = Pass(
        entry=f"measure_{side}s",
        count=count,
        sizes={
            heads: "heads" if "h" in trees.axes else 1,
            groups: ["ceil_div", length, _GROUP_LEAVES * trees.leaf],
            count: product(wanted, *["batch"] * ("b" in trees.axes), heads, groups),
            trees.size: ["*", count, 2 * _GROUP_LEAVES * len(trees.terms)],
        },
        indexed=(trees.size,),
        reads=mark_arrays(spec),
        writes=(trees.array,),
    )
    joins = f"{side}_join_count"
    join = Pass(
        entry=f"join_{side}_minima",
        count=joins,
        sizes={joins: ["if", joined, count, 0] if joined != 1 else count},
        writes=(trees.array,),
    )
    return [measure, join] if joined else [measure]
