"""A formula for the calls at which the integers of a custom function fit in 32 bits.

Formulas cannot follow a function step by step, so this lists boxes of sizes that are safe. Like
Python for device arrays, it knows nothing of the values in tables.
"""

from bisect import bisect_left
from functools import lru_cache

from attngen.expr.node import Node
from attngen.expr.ranges import fits, integer_ranges
from attngen.program.formula import Formula
from attngen.spec.operands import MAX_LENGTH

_COUNTS = (2**31 - 1, 2**16, 2**12, *(2**power for power in range(10, -1, -1)))
_FARTHEST = 2 * MAX_LENGTH
_COUNTED = {"b": "batch", "h": "heads"}
_SHIFT: Formula = ["max", "q_shift", ["-", 0, "q_shift"]]

# The most batch entries and heads, and the farthest position, at which a function is safe.
_Boxes = tuple[tuple[int, int], ...]


def integers_fit(root: Node, *, lengths_vary: bool, takes_offsets: bool) -> Formula | None:
    """None if they do at every size."""
    signed = _boxes(root, is_signed=True)
    if signed == ((_COUNTS[0], _FARTHEST),):
        return None
    reach: Formula = ["max", "kv_len", ["+", "q_len", _SHIFT]]
    if takes_offsets:
        # Only the device knows the offsets. As in Python, they count as at most `kv_len`.
        return _within(root, signed, ["+", "kv_len", "q_len"])
    ends_late: Formula = 0 if lengths_vary else ["<=", "q_len", "kv_len"]
    never_negative = ["if", "align_end", ends_late, ["<=", 0, "q_shift"]]
    unsigned = _boxes(root, is_signed=False)
    if unsigned == signed:
        return _within(root, signed, reach)
    return ["if", never_negative, _within(root, unsigned, reach), _within(root, signed, reach)]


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

    def overflows(count: int, reach: int) -> bool:
        known = dict.fromkeys(_COUNTED, (0, count - 1))
        known |= {"q_idx": (-reach * is_signed, reach - 1), "kv_idx": (0, reach - 1)}
        ranges = integer_ranges(root, known)
        exponents = [ranges[node.args[1]] for node in ranges if node.op == "pow"]
        return not all(map(fits, ranges.values())) or any(low < 0 for low, _ in exponents)

    boxes, farthest = [], 0
    for count in _COUNTS:
        if farthest < _FARTHEST and not overflows(count, farthest + 1):
            reaches = range(farthest + 1, _FARTHEST + 1)
            farthest += bisect_left(reaches, True, key=lambda reach: overflows(count, reach))
            boxes.append((count, farthest))
    return tuple(boxes)
