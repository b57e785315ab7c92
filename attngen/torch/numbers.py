"""Numbers that keep changing, such as a decoder's position, become tables.

A captured number is a constant of the kernel, which is fastest. But each new value is then a new
kernel. So once the same expressions have come with a few sets of constants, those that differ are
read at run time.
"""

import math
from collections.abc import Hashable, Mapping

from attngen.base.checks import FLOAT32_MAX
from attngen.expr.node import Node, make, rewrite, walk
from attngen.expr.ranges import fits, integer_ranges
from attngen.spec.operands import MAX_LENGTH

MOST_SPECIALISATIONS = 3
_MOST_FORMS = 1024
_ANY_CALL = {
    **dict.fromkeys(("b", "h", "kv_idx"), (0, MAX_LENGTH)),
    "q_idx": (-MAX_LENGTH, MAX_LENGTH),
}
# For each form of expression: the sets of constants that have their own kernels, and the places
# of the constants that have been seen to change.
_seen: dict[Hashable, tuple[list[list[Node]], set[int]]] = {}


def with_changing_numbers_lifted(
    nodes: Mapping[str, Node], first_place: int
) -> tuple[dict[str, Node], list[int | float]]:
    """The expressions, and the numbers that they now read from the tables at `first_place` on."""
    constants = [
        node
        for node in walk(*nodes.values())
        if node.op == "const" and node.type != "bool" and math.isfinite(node.value)
    ]
    form = (first_place, *_lifted(nodes, constants, first_place).items())
    if len(_seen) >= _MOST_FORMS:
        _seen.clear()
    specialised, changing = _seen.setdefault(form, ([], set()))
    if constants not in specialised and len(specialised) < MOST_SPECIALISATIONS:
        specialised.append(constants)
    if constants in specialised or _may_overflow(nodes):
        return dict(nodes), []
    for earlier in specialised:
        changing.update(n for n, node in enumerate(constants) if node is not earlier[n])
    lifted = [constants[n] for n in sorted(changing)]
    return _lifted(nodes, lifted, first_place), [node.value for node in lifted]


def _lifted(nodes: Mapping[str, Node], constants: list[Node], first_place: int) -> dict[str, Node]:
    tables = {
        node: make("lookup", node.type, (), place)
        for place, node in enumerate(constants, first_place)
    }
    return {role: rewrite(root, lambda x: tables.get(x, x)) for role, root in nodes.items()}


def _may_overflow(nodes: Mapping[str, Node]) -> bool:
    """Then the numbers stay constants, so that each call is checked against its lengths."""
    ranges = [span for root in nodes.values() for span in integer_ranges(root, _ANY_CALL).values()]
    return not all(map(fits, ranges)) or any(
        (node.op, node.type) == ("pow", "int")
        or ((node.op, node.type) == ("const", "float") and FLOAT32_MAX < abs(node.value) < math.inf)
        for node in walk(*nodes.values())
    )
