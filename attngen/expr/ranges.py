"""The numbers that integer expressions can reach, in order to rule out 32-bit overflow."""

import math
from collections.abc import Mapping
from itertools import product

import numpy as np

from attngen.expr.evaluate import UFUNCS
from attngen.expr.node import INT_MAX, INT_MIN, Node, walk

Range = tuple[int, int]
ANY_INT: Range = (INT_MIN, INT_MAX)


def integer_ranges(root: Node, known: Mapping[str, Range]) -> dict[Node, Range]:
    """Inclusive limits of each integer node, in exact arithmetic.

    `known` gives the range of variables and, under "table <name>", of arrays' elements. A node
    that depends on anything else (a score, or an array that cannot be read) is left out.
    """
    found: dict[Node, Range] = {}
    floats: dict[Node, tuple[float, float]] = {}
    for node in walk(root):
        if node.type == "float":
            operands = node.args[1:] if node.op == "where" else node.args
            operands = operands[:1] if node.op == "sloped" else operands
            spans = [
                (0, 1) if x.type == "bool" else _limited(found[x]) if x in found else floats.get(x)
                for x in operands
            ]
            if all(spans) and (span := _float_range(node, *filter(None, spans))):
                floats[node] = span
        if node.type != "int":
            continue
        if node.op == "const":
            found[node] = (node.value, node.value)
        elif node.op in ("var", "lookup", "load"):
            name = node.value if node.op == "var" else f"table {node.value}"
            if name in known:
                found[node] = known[name]
        elif node.op == "to_int":
            if node.args[0].type == "bool":
                found[node] = (0, 1)
            elif span := floats.get(node.args[0]):
                found[node] = (math.floor(span[0]), math.ceil(span[1]))
        else:
            operands = node.args[1:] if node.op == "where" else node.args
            if all(arg in found for arg in operands):
                found[node] = _range(node.op, *(_limited(found[arg]) for arg in operands))
    return found


def fits(limits: Range) -> bool:
    return limits[0] >= INT_MIN and limits[1] <= INT_MAX


def _float_range(node: Node, *spans: tuple[float, float]) -> tuple[float, float] | None:
    """For operations whose extremes lie at the ends of their operands' ranges, or at zero."""
    if node.op == "const":
        ends = [node.value]
    elif node.op == "mod":
        ends = [0, *map(float, spans[1])]
    elif node.op in ("sin", "cos"):
        ends = [-1.0, 1.0]
    elif node.op in ("to_float", "where", "sloped"):
        ends = [float(end) for span in spans for end in span]
    elif node.op in UFUNCS:
        points = [(low, high, min(max(0, low), high)) for low, high in spans]
        with np.errstate(all="ignore"):
            ends = [UFUNCS[node.op](*map(float, corner)) for corner in product(*points)]
    else:
        return None
    return (min(ends), max(ends)) if np.isfinite(ends).all() else None


def _limited(limits: Range) -> Range:
    """An overflow is reported where it happens; what follows must not grow without end."""
    return max(min(limits[0], 2**64), -(2**64)), max(min(limits[1], 2**64), -(2**64))


def _range(op: str, a: Range, b: Range = (0, 0)) -> Range:
    size = max(abs(a[0]), abs(a[1]))
    match op:
        case "add":
            ends = [a[0] + b[0], a[1] + b[1]]
        case "sub":
            ends = [a[0] - b[1], a[1] - b[0]]
        case "mul":
            ends = [x * y for x in a for y in b]
        case "among":
            ends = [*a]
        case "neg":
            ends = [-a[0], -a[1]]
        case "not":
            ends = [~a[0], ~a[1]]
        case "abs":
            ends = [max(a[0], -a[1], 0), size]
        case "min":
            ends = [min(a[0], b[0]), min(a[1], b[1])]
        case "max":
            ends = [max(a[0], b[0]), max(a[1], b[1])]
        case "where":
            ends = [*a, *b]
        case "floordiv":
            divisors = [y for y in (*b, -1, 0, 1) if b[0] <= y <= b[1]]
            ends = [x // y if y else 0 for x in a for y in divisors]
        case "mod":
            ends = [min(0, b[0] + 1), max(0, b[1] - 1)]
        case "shl" | "shr":
            counts = [min(max(y, 0), 64) for y in b] + ([64] if b[0] < 0 else [])
            ends = [x << y if op == "shl" else x >> y for x in a for y in counts]
            ends += [0] if b[0] < 0 else []
        case "pow":
            top = max(size, 1) ** min(max(b[1], 0), 64)
            ends = [-top if a[0] < 0 else 0, top]
        case "and" if a[0] >= 0 or b[0] >= 0:
            ends = [0, min(x[1] for x in (a, b) if x[0] >= 0)]
        case _:
            top = 1 << max((~x if x < 0 else x).bit_length() for x in (*a, *b))
            ends = [-top if min(a[0], b[0]) < 0 else 0, top - 1]
    return min(ends), max(ends)
