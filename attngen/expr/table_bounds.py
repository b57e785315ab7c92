"""Bounds that see into a mask's tables, over any box of rows and keys.

A term of the row alone, or of the key alone, lies between extremes that the device measures. A term
that is constant over the box is computed at its corner.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from attngen.expr.bounds import KV_FIRST, Q_FIRST, UNDECIDED, Interval, interval
from attngen.expr.hoist import level
from attngen.expr.node import (
    FALSE,
    INT_MAX,
    INT_MIN,
    KV_IDX,
    Q_IDX,
    TRUE,
    Node,
    apply,
    chain,
    make,
    var,
    walk,
    where,
)

# Of rows, and of keys. Each costs workgroup memory.
_MOST_MEASURED = 8
# Bounds on fewer pairs than this save little over trying each.
_LEAST_CELL = 32
# The rows and keys of aligned cells in which a term is constant. 0 sets no limit.
Cell = tuple[int, int]


@dataclass(frozen=True)
class TableBounds:
    everywhere: Node
    somewhere: Node
    row_minima: dict[Node, Node]
    """Variables of the bounds. Each stands for the least value of an integer term over the rows."""
    key_minima: dict[Node, Node]
    """The same over the keys. Minima over more than the box will do."""
    cell: Cell
    """A tile that holds several cells is best judged cell by cell."""
    sees_all: bool
    """Whether every test in the mask has bounds over a box of any size."""


def table_bounds(mask: Node, is_measurable: Callable[[Node], bool]) -> TableBounds:
    """`is_measurable` says which terms of one index may have their extremes measured."""
    measured = _measured_terms(mask, is_measurable)
    minima: dict[str, dict[Node, Node]] = {"row": {}, "column": {}}
    spans: dict[Node, Interval] = {}
    steady: dict[Node, Node] = {}
    cells: dict[Node, Cell] = {}
    corners = {Q_IDX: Q_FIRST, KV_IDX: KV_FIRST}
    # Those whose bounds may be any integers, so that arithmetic on them may wrap.
    unchecked: set[Node] = set()
    read_once: list[Node] = []
    for node in walk(mask):
        corners.setdefault(
            node, make(node.op, node.type, tuple(corners[x] for x in node.args), node.value)
        )
        if node.op == "load" or node.type == "float" or not unchecked.isdisjoint(node.args):
            unchecked.add(node)
        steady[node] = chain("and", (steady[x] for x in node.args))
        cells[node] = _cell(node, [cells[x] for x in node.args])
        if node in measured:
            span: Interval | None = _extremes(node, minima[level(node)])
            unchecked.add(node)
        elif (span := interval(node, spans)) and node in unchecked:
            span = _unless_it_wraps(node, span, spans)
        if span and (node in measured or _levels_off(node)):
            steady[node] = _is_one_value(span) | (steady[node] if node in measured else FALSE)
            cells[node] = _cell_of_level(node, cells[node])
        if not span and node.type != "float" and is_large(cells[node]):
            span = _if_steady(steady[node], corners[node])
            read_once.append(node)
            unchecked.add(node)
        if span or node.type == "bool":
            spans[node] = span or UNDECIDED
    used = set(walk(*spans[mask]))
    rows, keys = ({x: term for x, term in side.items() if x in used} for side in minima.values())
    cell = _common([cells[node] for node in read_once if corners[node] in used])
    tests = walk(mask, into=lambda node: node not in measured)
    is_blind = any(node in read_once or spans.get(node) == UNDECIDED for node in tests)
    return TableBounds(*spans[mask], rows, keys, cell if is_large(cell) else (0, 0), not is_blind)


def reads_keys_by_block(mask: Node, least: int) -> bool:
    """Whether `mask` knows a key only by the number of its block, of `least` keys or more."""
    uses = [node for node in walk(mask) if KV_IDX in node.args]
    return all(_cell_of_level(node, (0, 0))[1] >= least for node in uses)


def _measured_terms(mask: Node, is_measurable: Callable[[Node], bool]) -> set[Node]:
    """The largest terms of one index that have no interval."""
    spans: dict[Node, Interval] = {}
    for node in walk(mask):
        if span := interval(node, spans):
            spans[node] = span

    def suits(node: Node) -> bool:
        is_candidate = node not in spans and node.type != "float" and level(node) != "pair"
        return is_candidate and is_measurable(node)

    found = list(filter(suits, walk(mask, into=lambda node: not suits(node))))
    sides = ([x for x in found if level(x) == side] for side in ("row", "column"))
    return {node for side in sides for node in side[:_MOST_MEASURED]}


def _extremes(term: Node, minima: dict[Node, Node]) -> Interval:
    """Inverting a term reverses its order, so its greatest value is a minimum too."""
    least, inverse = (var(f"{level(term)}_minimum{len(minima) + i}") for i in (0, 1))
    if term.type == "bool":
        minima |= {least: apply("to_int", term), inverse: apply("to_int", ~term)}
        return least > 0, inverse <= 0
    minima |= {least: term, inverse: ~term}
    return least, ~inverse


def _unless_it_wraps(node: Node, span: Interval, spans: dict[Node, Interval]) -> Interval:
    """No call checks the entries of a device's table, and what is unknown spans all integers."""
    if span[0] is node or node.type == "bool":
        return span
    operands = [spans[arg] for arg in node.args]
    constants = [abs(arg.value) for arg in node.args if arg.op == "const"]
    divisor = node.args[-1]
    match node.op:
        case "add" | "sub" | "neg" | "abs":
            limits = [2**30 - 1] * 2
        case "mul" if constants:
            operands = [spans[arg] for arg in node.args if arg.op != "const"]
            limits = [INT_MAX // max(constants[0], 1)]
        case "mul" | "shl":
            limits = [2**15 - 1, 15 if node.op == "shl" else 2**15]
        case "floordiv" | "mod" if divisor.op != "const" or divisor.value < 0:
            limits = [INT_MAX] * 2
        case _:
            return span
    pairs = zip(operands, limits, strict=False)
    fits = chain("and", ((low >= -most) & (high <= most) for (low, high), most in pairs))
    return where(fits, span[0], INT_MIN), where(fits, span[1], INT_MAX)


def _levels_off(node: Node) -> bool:
    """Whether its interval may show it constant when its operands are not."""
    return node.op in ("floordiv", "shr") or node.type == "bool" or node is Q_IDX or node is KV_IDX


def _is_one_value(span: Interval) -> Node:
    low, high = span
    return TRUE if low is high else low | ~high if low.type == "bool" else apply("eq", low, high)


def _if_steady(steady: Node, value: Node) -> Interval:
    if value.type == "bool":
        return steady & value, ~steady | value
    return where(steady, value, INT_MIN), where(steady, value, INT_MAX)


def _cell(node: Node, operands: list[Cell]) -> Cell:
    return (1, 0) if node is Q_IDX else (0, 1) if node is KV_IDX else _common(operands)


def _cell_of_level(node: Node, of_operands: Cell) -> Cell:
    """Only the quotient of an index is known to change at regular places."""
    if not node.args:
        return of_operands
    index, step = node.args[0], node.args[-1]
    is_quotient = node.op in ("floordiv", "shr") and node.type == "int"
    if not is_quotient or step.op != "const" or not 0 < step.value < 2**20:
        return 0, 0
    size = step.value if node.op == "floordiv" else 2 ** min(step.value, 20)
    return size * (index is Q_IDX), size * (index is KV_IDX)


def _common(cells: list[Cell]) -> Cell:
    return math.gcd(*(rows for rows, _ in cells)), math.gcd(*(keys for _, keys in cells))


def is_large(cell: Cell) -> bool:
    rows, keys = cell
    return (rows or 8) * (keys or 8) >= _LEAST_CELL and keys != 1
