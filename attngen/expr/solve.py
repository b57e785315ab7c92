"""Rewrite a mask so that it says `kv_idx <= last` and `kv_idx >= first` wherever it can.

Limits in that form cost one comparison a score, and let a kernel jump straight to its next tile.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, reduce

from attngen.expr.node import (
    COMPARISONS,
    KV_IDX,
    ONE,
    ZERO,
    Node,
    apply,
    chain,
    clamp,
    const,
    maximum,
    minimum,
    terms,
    walk,
)
from attngen.expr.ranges import ANY_INT, Range, fits, integer_ranges

_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_HALF_RANGE = 2**30
# Each `abs` doubles the limits. Deeper nests are left to interval bounds.
_MOST_FOLDS = 3
# A longer chain of `and` or `or` is not copied into each chain that continues it.
_MOST_COPIED = 16

# A sum of terms, each with its coefficient; ONE carries the constant.
Sum = dict[Node, int]


def is_limit(node: Node, op: str) -> bool:
    """Whether `node` is `kv_idx <= limit` (op "le") or `kv_idx >= limit` (op "ge")."""
    return node.op == op and node.args[0] is KV_IDX and "kv_idx" not in node.args[1].reads


def chain_reader(root: Node) -> Callable[[Node], list[Node]]:
    """Like `terms`, for the chains under `root`. A long one that several share stays whole."""
    uses = Counter(arg for node in walk(root) for arg in node.args)
    whole = {node for node, count in uses.items() if count > 1 and _is_long(node)}

    def links(top: Node) -> list[Node]:
        def continues(node: Node) -> bool:
            return node is top or (node.op == top.op and node not in whole)

        return [node for node in walk(top, into=continues) if not continues(node)]

    return links


def _is_long(node: Node) -> bool:
    return node.op in ("and", "or") and len(terms(node, node.op)) > _MOST_COPIED


def solve_for_key(mask: Node, known: Mapping[str, Range]) -> Node:
    """An equal mask with its key limits solved. `known` bounds the variables for every call."""
    links = chain_reader(mask)

    @cache
    def solve(node: Node, negated: bool) -> Node:
        if node.op == "not":
            return solve(node.args[0], not negated)
        if node.op in ("and", "or"):
            op = {"and": "or", "or": "and"}[node.op] if negated else node.op
            return _join(op, [solve(term, negated) for term in links(node)])
        if node.op in COMPARISONS and node.args[0].type == "int":
            op = _OPPOSITE[node.op] if negated else node.op
            return _comparison(op, *node.args, known=known) or apply(op, *node.args)
        return ~node if negated else node

    return solve(mask, False)


def _join(op: str, parts: list[Node]) -> Node:
    """`parts` joined by `op`, with at most one limit of each direction, lower limit first."""
    parts = [term for part in parts for term in ([part] if _is_long(part) else terms(part, op))]
    merged = []
    for side in ("ge", "le"):
        if limits := [part.args[1] for part in parts if is_limit(part, side)]:
            pick = minimum if (side == "le") == (op == "and") else maximum
            merged.append(apply(side, KV_IDX, reduce(pick, limits)))
    others = [part for part in parts if not (is_limit(part, "le") or is_limit(part, "ge"))]
    return chain(op, merged + others)


def _comparison(op: str, a: Node, b: Node, *, known: Mapping[str, Range]) -> Node | None:
    if op in ("eq", "ne"):
        sides = ("le", "ge") if op == "eq" else ("lt", "gt")
        halves = [half for side in sides if (half := _comparison(side, a, b, known=known))]
        return _join("and" if op == "eq" else "or", halves) if len(halves) == 2 else None
    small, large = (a, b) if op in ("lt", "le") else (b, a)
    strict = {ONE: 1} if op in ("lt", "gt") else {}
    return _at_most_zero(_add(_add(strict, as_sum(small), 1), as_sum(large), -1), known)


def _at_most_zero(total: Sum, known: Mapping[str, Range], folds: int = 0) -> Node | None:
    """`total <= 0` as limits on the key, or None where that is impossible or could overflow."""
    moving = [term for term in total if "kv_idx" in term.reads]
    if len(moving) != 1:
        return None
    (term,) = moving
    factor = total[term]
    rest = {other: weight for other, weight in total.items() if other is not term}
    if term.op == "abs" and abs(factor) == 1 and folds < _MOST_FOLDS:
        sides = [_add(rest, as_sum(term.args[0]), sign) for sign in (1, -1)]
        halves = [half for side in sides if (half := _at_most_zero(side, known, folds + 1))]
        return _join("and" if factor > 0 else "or", halves) if len(halves) == 2 else None
    if term.op == "floordiv" and abs(factor) == 1:
        dividend, divisor = term.args
        if divisor.op != "const" or divisor.value <= 0:
            return None
        # x // d <= n is x <= n * d + d - 1, and x // d >= n is x >= n * d.
        slack = {ONE: 1 - divisor.value} if factor > 0 else {}
        scaled = _add(slack, rest, divisor.value)
        return _at_most_zero(_add(scaled, as_sum(dividend), factor), known, folds)
    if term is not KV_IDX:
        return None
    rest = _with_table_clamped(rest, total, known)
    if factor > 0:
        solved = _as_node(_add({}, rest, -1)) // factor
    else:
        solved = _as_node(_add(rest, {ONE: -factor - 1}, 1)) // -factor
    if not _never_overflows(solved, known):
        return None
    return apply("le" if factor > 0 else "ge", KV_IDX, solved)


def _with_table_clamped(rest: Sum, total: Sum, known: Mapping[str, Range]) -> Sum:
    """Clamp a lone table value, which could be 2**31 - 1, where that cannot change the outcome."""
    loads = [term for term, weight in rest.items() if term.op == "load" and abs(weight) == 1]
    if len(loads) != 1:
        return rest
    others = _as_node({term: weight for term, weight in total.items() if term is not loads[0]})
    low, high = integer_ranges(others, known).get(others, ANY_INT)
    if max(-low, high) >= _HALF_RANGE:
        return rest
    clamped = clamp(loads[0], -_HALF_RANGE, _HALF_RANGE)
    return {clamped if term is loads[0] else term: weight for term, weight in rest.items()}


def _never_overflows(limit: Node, known: Mapping[str, Range]) -> bool:
    # The range of a cast from a float leaves out rounding, so it is no proof.
    if any(node.type == "float" for node in walk(limit)):
        return False
    tables = {f"table {node.value}": ANY_INT for node in walk(limit) if node.op == "load"}
    ranges = integer_ranges(limit, {**tables, **known})
    return limit in ranges and all(map(fits, ranges.values()))


def _add(total: Sum, other: Sum, factor: int) -> Sum:
    summed = {term: total.get(term, 0) + factor * other.get(term, 0) for term in total | other}
    return {term: weight for term, weight in summed.items() if weight}


def _is_linear(node: Node) -> bool:
    scales = node.op == "mul" and any(arg.op == "const" for arg in node.args)
    return scales or node.op in ("add", "sub", "neg")


def as_sum(root: Node) -> Sum:
    """`root` is an integer."""
    sums: dict[Node, Sum] = {}
    for node in walk(root, into=_is_linear):
        if not _is_linear(node):
            sums[node] = _add({}, {ONE: 1}, node.value) if node.op == "const" else {node: 1}
            continue
        parts = [sums[arg] for arg in node.args]
        if node.op in ("add", "sub"):
            sums[node] = _add(parts[0], parts[1], 1 if node.op == "add" else -1)
        elif node.op == "neg":
            sums[node] = _add({}, parts[0], -1)
        elif node.args[0].op == "const":
            sums[node] = _add({}, parts[1], node.args[0].value)
        else:
            sums[node] = _add({}, parts[0], node.args[1].value)
    return sums[root]


def _as_node(total: Sum) -> Node:
    result = ZERO
    for term, weight in sorted(total.items(), key=lambda item: (item[0] is ONE, item[1] < 0)):
        size = term * const(abs(weight))
        result = result + size if weight > 0 else -size if result is ZERO else result - size
    return result
