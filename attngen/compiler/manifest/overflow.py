"""A formula for the calls at which the integers of a custom function fit in 32 bits.

Formulas cannot follow a function step by step, so this lists boxes of sizes that are safe. Like
Python for device arrays, it knows nothing of the values in tables.
"""

from bisect import bisect_right
from functools import lru_cache, partial

from attngen.expr.node import INT_MAX, INT_MIN, Node, apply, clamp, make, rewrite
from attngen.expr.ranges import fits, integer_ranges
from attngen.program.formula import Formula
from attngen.spec.operands import MAX_LENGTH

_COUNTS = (2**31 - 1, 2**16, 2**12, *(2**power for power in range(10, -1, -1)))
_FARTHEST = 2 * MAX_LENGTH
_NO_STEPS: tuple[Node, ...] = ()
_COUNTED = {"b": "batch", "h": "heads"}
SHIFT: Formula = ["max", "q_shift", ["-", 0, "q_shift"]]

# The most batch entries and heads, and the farthest position, at which a function is safe.
_Boxes = tuple[tuple[int, int], ...]


def integers_fit(root: Node, *, lengths_vary: bool, takes_offsets: bool) -> Formula | None:
    """None if they do at every size."""
    root = rewrite(root, _with_bounded_casts)
    # The search is over these steps alone, and most functions have none.
    root = make("steps", "bool", _at_risk(root, _COUNTS[0], _FARTHEST, is_signed=True))
    if not root.args:
        return None
    signed = _boxes(root, is_signed=True)
    reach: Formula = ["max", "kv_len", ["+", "q_len", SHIFT]]
    if takes_offsets:
        # Only the device knows the offsets. As in Python, they count as at most `kv_len`.
        return _within(root, signed, ["+", "kv_len", "q_len"])
    ends_late: Formula = 0 if lengths_vary else ["<=", "q_len", "kv_len"]
    never_negative = ["if", "align_end", ends_late, ["<=", 0, "q_shift"]]
    unsigned = _boxes(root, is_signed="q_idx" not in root.reads)
    if unsigned == signed:
        return _within(root, signed, reach)
    return ["if", never_negative, _within(root, unsigned, reach), _within(root, signed, reach)]


def _with_bounded_casts(node: Node) -> Node:
    """An integer's range at the largest sizes may be more than a float can hold."""
    is_cast = node.op == "to_float" and node.args[0].type == "int"
    return apply("to_float", clamp(node.args[0], INT_MIN, INT_MAX)) if is_cast else node


def _within(root: Node, boxes: _Boxes, reach: Formula) -> Formula:
    counted = [size for name, size in _COUNTED.items() if name in root.reads]
    allowed: Formula = 0
    for count, farthest in boxes:
        is_inside = ["<=", ["max", 1, *counted], count]
        allowed = ["if", is_inside, farthest, allowed] if counted else farthest
    return ["<=", reach, allowed]


@lru_cache(maxsize=64)
def _boxes(root: Node, *, is_signed: bool) -> _Boxes:
    """Each has fewer entries and heads than the one before, and reaches farther."""
    boxes, farthest = [], 0
    for count in _COUNTS:
        at_risk = partial(_at_risk, root, count, is_signed=is_signed)
        if farthest < _FARTHEST and not at_risk(farthest + 1):
            farthest += bisect_right(range(farthest + 1, _FARTHEST + 1), _NO_STEPS, key=at_risk)
            boxes.append((count, farthest))
    return tuple(boxes)


def _at_risk(root: Node, count: int, reach: int, *, is_signed: bool) -> tuple[Node, ...]:
    known = dict.fromkeys(_COUNTED, (0, count - 1))
    known |= {"q_idx": (-reach * is_signed, reach - 1), "kv_idx": (0, reach - 1)}
    ranges = integer_ranges(root, known)
    bad_powers = [x for x in ranges if x.op == "pow" and ranges[x.args[1]][0] < 0]
    return (*(x for x in ranges if not fits(ranges[x])), *bad_powers)
