"""The pieces of a backward kernel that differ between variants, printed for one target."""

from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace

from attngen.compiler.key_marks import marks_of
from attngen.compiler.lowering import DOT, SCALE, lower
from attngen.compiler.manifest.parts import SMALL_PASS_THREADS
from attngen.compiler.passes.backward import rotated_arrays
from attngen.compiler.passes.minima import Trees, measured_bounds
from attngen.compiler.source.rope import rope_code
from attngen.compiler.source.summary import measured_code
from attngen.compiler.source.variant import SEQUENCE, sequence_lengths, shared_code, terms_of
from attngen.expr import bounds
from attngen.expr.derivative import NO_SLOPE, UNIT_SLOPE, derivative
from attngen.expr.node import KV_IDX, Q_IDX, Node, make, var, walk
from attngen.expr.printer import Printer
from attngen.spec import Spec
from attngen.spec.operands import Operand

_GRAD_SCORE = var("grad_score", "float")
_NAMES = SEQUENCE | {
    DOT: "dot_product",
    **{x: x.value for x in (Q_IDX, KV_IDX, _GRAD_SCORE)},
    **{x: x.value for x in (bounds.Q_FIRST, bounds.Q_LAST, bounds.KV_FIRST, bounds.KV_LAST)},
}


def backward_code(
    spec: Spec, target: str, gradients: Mapping[str, Operand], trees: list[Trees]
) -> SimpleNamespace:
    """`gradients` has that of each table that gets one, by the table's name."""
    lowered, printer = lower(spec), Printer(target)
    score, anywhere = lowered.score or DOT * SCALE, lowered.bounds.anywhere
    if trees:
        anywhere = measured_bounds(spec).somewhere
    minima = {name: name.value for x in trees for name in x.terms}
    hoisted = dict(_NAMES)
    row = terms_of(printer, "row", Q_IDX, lowered, hoisted)
    column = terms_of(printer, "column", KV_IDX, lowered, hoisted)
    return SimpleNamespace(
        **shared_code(spec, lowered, printer, marks_of(spec)),
        lengths=sequence_lengths(printer, spec, lowered)[:3],
        visible=printer.print([lowered.mask], _NAMES),
        anywhere=printer.print([anywhere], _NAMES | minima),
        measured=measured_code(trees, printer, SEQUENCE),
        small_pass_threads=SMALL_PASS_THREADS,
        opaque=lowered.bounds.opaque,
        # The score, and its slope along the dot product.
        score=printer.print([score, derivative(score, DOT)], _NAMES),
        # On tensor cores, what a row or a column decides is worked out once for many pairs.
        row=row,
        column=column,
        shown=printer.print([lowered.mask], hoisted),
        score_alone=printer.print([score], hoisted),
        hoisted_score=printer.print([score, derivative(score, DOT)], hoisted),
        everywhere=printer.print([lowered.bounds.everywhere], _NAMES),
        # For each lookup into the table in turn: the element's place, and the pair's share of it.
        lookups={
            gradient.name: printer.print(_shares(score, lowered.tables.get(name), gradient), _NAMES)
            for name, gradient in gradients.items()
        },
        rope=rope_code(spec, longest_run=1),
        rotated=rotated_arrays(spec),
    )


def _shares(score: Node, table: Operand | None, gradient: Operand) -> list[Node]:
    """`table` is None if nothing reads it."""
    if table is None:
        return []
    renamed = {
        var(getattr(table, kind)(axis)): var(getattr(gradient, kind)(axis))
        for kind in ("size", "stride")
        for axis in range(table.rank)
    }

    @cache
    def place(node: Node) -> Node:
        """The gradient has sizes and strides of its own. A lookup within an index keeps its own."""
        if node in renamed or node.op == "load":
            return renamed.get(node, node)
        return make(node.op, node.type, tuple(map(place, node.args)), node.value)

    shares = []
    for load in (x for x in walk(score) if x.op == "load" and x.value == table.name):
        if (slope := derivative(score, load)) is not NO_SLOPE:
            shares += [
                place(load.args[0]),
                _GRAD_SCORE if slope is UNIT_SLOPE else _GRAD_SCORE * slope,
            ]
    return shares
