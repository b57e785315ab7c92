"""What a mask does over a whole tile, by interval arithmetic on expressions.

The results are expressions in the tile's corners. Kernels evaluate them, so lengths stay run-time
values and no block mask is built.
"""

from dataclasses import dataclass
from functools import cache, reduce

from attngen.expr.node import (
    COMPARISONS,
    FALSE,
    KV_IDX,
    Q_IDX,
    TRUE,
    Node,
    apply,
    chain,
    maximum,
    minimum,
    terms,
    var,
    walk,
    where,
)
from attngen.expr.solve import chain_reader, is_limit

# A tile's corners, inclusive.
Q_FIRST, Q_LAST = var("q_first"), var("q_last")
KV_FIRST, KV_LAST = var("kv_first"), var("kv_last")

# (lowest, highest). For a boolean that is (true everywhere, true somewhere).
Interval = tuple[Node, Node]
UNDECIDED: Interval = (FALSE, TRUE)
_TABLE_READS = ("load", "lookup", "listed")


@dataclass(frozen=True)
class TileBounds:
    everywhere: Node
    """True only if every pair of the tile is visible."""
    earliest_key: Node
    """No key from `kv_first` up to this one is visible."""
    somewhere: Node
    """False only if no pair is visible. Leaves out what `earliest_key` has settled."""
    anywhere: Node
    """The same, with nothing left out. It serves along the queries too."""
    opaque: bool
    """Whether part of the mask, such as a table, is beyond the reach of intervals."""


def tile_bounds(mask: Node, no_key: Node) -> TileBounds:
    """Bounds of a solved `mask`. `no_key` is the earliest key when none is left."""
    spans: dict[Node, Interval] = {}
    opaque = False
    for node in walk(mask):
        span = interval(node, spans)
        if span is None and node.type == "bool":
            span, opaque = UNDECIDED, True
        if span is not None:
            spans[node] = span

    links = chain_reader(mask)

    @cache
    def earliest(node: Node, key: Node) -> Node:
        if node.op in ("and", "or") and key is not KV_FIRST:
            # From the tile's start, not from `key`: nested starts would multiply the code.
            return maximum(key, earliest(node, KV_FIRST))
        if node.op == "and":
            return reduce(lambda found, term: earliest(term, found), links(node), key)
        if node.op == "or":
            return reduce(minimum, [earliest(term, key) for term in links(node)])
        if is_limit(node, "ge") and node.args[1] in spans:
            return maximum(key, spans[node.args[1]][0])
        if is_limit(node, "le") and node.args[1] in spans:
            return where(key <= spans[node.args[1]][1], key, no_key)
        return key

    unsettled = [t for t in terms(mask, "and") if not (is_limit(t, "le") or is_limit(t, "ge"))]
    return TileBounds(
        everywhere=spans[mask][0],
        earliest_key=earliest(mask, KV_FIRST),
        somewhere=chain("and", (spans[term][1] for term in unsettled)),
        anywhere=spans[mask][1],
        opaque=opaque,
    )


def interval(node: Node, spans: dict[Node, Interval]) -> Interval | None:
    """From the `spans` of its operands."""
    if node is Q_IDX:
        return Q_FIRST, Q_LAST
    if node is KV_IDX:
        return KV_FIRST, KV_LAST
    if not node.reads & {"q_idx", "kv_idx"}:
        return node, node
    # Drivers round floats in their own ways, so an interval of floats could hide a visible pair.
    if any(x.type == "float" for x in (node, *node.args)) or node.op in _TABLE_READS:
        return None
    if not all(arg in spans for arg in node.args):
        return None
    operands = [spans[arg] for arg in node.args]
    if node.op == "where":
        return _choice(*operands)
    if node.op in COMPARISONS:
        return _comparison(node.op, *operands)
    return (_logic if node.type == "bool" else _arithmetic)(node.op, *operands)


def _hull(values: list[Node]) -> Interval:
    distinct = list(dict.fromkeys(values))
    return reduce(minimum, distinct), reduce(maximum, distinct)


def _choice(condition: Interval, a: Interval, b: Interval) -> Interval:
    always, sometimes = condition
    either = ("and", "or") if a[0].type == "bool" else ("min", "max")
    low, high = (
        where(always, x, where(sometimes, apply(op, x, y), y))
        for op, x, y in zip(either, a, b, strict=True)
    )
    return low, high


def _comparison(op: str, a: Interval, b: Interval) -> Interval:
    if op in ("lt", "le"):
        return apply(op, a[1], b[0]), apply(op, a[0], b[1])
    if op in ("gt", "ge"):
        return apply(op, a[0], b[1]), apply(op, a[1], b[0])
    always, sometimes = (a[1] <= b[0]) & (a[0] >= b[1]), (a[0] <= b[1]) & (a[1] >= b[0])
    return (always, sometimes) if op == "eq" else (~sometimes, ~always)


def _logic(op: str, a: Interval, b: Interval = UNDECIDED) -> Interval:
    if op == "not":
        return ~a[1], ~a[0]
    if op == "xor":
        return (a[0] & ~b[1]) | (b[0] & ~a[1]), (a[1] & ~b[0]) | (b[1] & ~a[0])
    return apply(op, a[0], b[0]), apply(op, a[1], b[1])


def _arithmetic(op: str, a: Interval, b: Interval = UNDECIDED) -> Interval | None:
    (low, high), fixed = a, b[0] if b[0] is b[1] else None
    positive = fixed is not None and fixed.op == "const" and fixed.value > 0
    match op:
        case "to_int":
            return apply(op, low), apply(op, high)
        case "neg" | "not":
            return apply(op, high), apply(op, low)
        case "abs":
            return maximum(maximum(low, -high), 0), maximum(-low, high)
        case "add" | "min" | "max":
            return apply(op, low, b[0]), apply(op, high, b[1])
        case "sub":
            return low - b[1], high - b[0]
        case "mul" | "floordiv" | "shl" | "shr" if positive:
            return apply(op, low, b[0]), apply(op, high, b[0])
        case "mul":
            return _hull([x * y for x in a for y in b])
        case "floordiv" | "shl" | "shr" if fixed is not None:
            return _hull([apply(op, x, fixed) for x in a])
        case "mod" if fixed is not None:
            unbroken = apply("eq", low // fixed, high // fixed)
            return (
                where(unbroken, low % fixed, minimum(fixed, -1) + 1),
                where(unbroken, high % fixed, maximum(fixed, 1) - 1),
            )
    return None
