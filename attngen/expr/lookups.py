"""How expressions use their tables: along which axes, for which pairs, and how precisely."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from attngen.expr.node import COMPARISONS, FALSE, Q_IDX, TRUE, Node, values_only, walk

# These magnify a small error in their operands without limit.
_STEPS = (*COMPARISONS, "floor", "ceil", "floordiv", "mod", "to_int")


@dataclass(frozen=True)
class DirectIndex:
    """An axis of a table that is indexed by a variable itself, or by an "among"."""

    lookup: Node
    axis: int
    matters: Node
    """True for the pairs whose result may depend on this lookup."""

    @property
    def table(self) -> str:
        return str(self.lookup.value)

    @property
    def index(self) -> Node:
        return self.lookup.args[self.axis]

    def leaves(self, size: "Node | int") -> Node:
        """The pairs for which it matters and is out of range. Negative ones count from the end."""
        outside = self.index >= size
        return self.matters & (outside | (self.index < -size) if self.index is Q_IDX else outside)


def direct_indices(roots: Mapping[Node, Node]) -> Iterator[DirectIndex]:
    """`roots` gives, for each expression, the pairs for which its value matters."""
    matters = defaultdict(lambda: FALSE, roots)
    for node in reversed(list(walk(*roots))):
        for arg, guard in zip(node.args, _guards(node), strict=True):
            matters[arg] |= matters[node] & guard
        if node.op == "lookup":
            for axis, index in enumerate(node.args):
                if index.op in ("var", "among"):
                    yield DirectIndex(node, axis, matters[node])


def _guards(node: Node) -> tuple[Node, ...]:
    """For each operand, when it decides the result."""
    if node.op == "where":
        return TRUE, node.args[0], ~node.args[0]
    if node.op == "sloped":
        return TRUE, FALSE
    if node.type == "bool" and node.op in ("and", "or"):
        a, b = node.args
        return (b, a) if node.op == "and" else (~b, ~a)
    return (TRUE,) * len(node.args)


def possibly(condition: Node, is_unknown: Callable[[Node], bool]) -> Node:
    """True wherever `condition` may be, whatever the values of the nodes that are unknown."""
    unknown: set[Node] = set()
    # For each boolean: where it may be true, and where it may be false.
    may: dict[Node, tuple[Node, Node]] = {}
    for node in walk(condition):
        if is_unknown(node) or not unknown.isdisjoint(node.args):
            unknown.add(node)
        if node.type != "bool":
            continue
        if node not in unknown:
            may[node] = node, ~node
        elif node.op == "not":
            may[node] = may[node.args[0]][::-1]
        elif node.op in ("and", "or"):
            (a, not_a), (b, not_b) = (may[arg] for arg in node.args)
            may[node] = (a & b, not_a | not_b) if node.op == "and" else (a | b, not_a & not_b)
        else:
            may[node] = TRUE, TRUE
    return may[condition][0]


class Precision(NamedTuple):
    """The tables whose rounding to float32 can do more than round the result."""

    magnified: set[str]
    """Their values are subtracted, compared, rounded or taken as angles."""
    stepped: set[str]
    """They are compared or rounded, so that the least error may show."""


def precision_needs(*roots: Node) -> Precision:
    needs = Precision(set(), set())
    carried: dict[Node, set[str]] = {}
    for node in walk(*map(values_only, roots)):
        source = node.args[0] if node.op == "to_float" else node
        operands = [carried[arg] for arg in node.args]
        tables = set[str]().union(*operands)
        if node.op in _STEPS:
            needs.magnified.update(tables)
            needs.stepped.update(tables)
        elif node.op in ("sin", "cos"):
            needs.magnified.update(tables)
        elif node.op in ("add", "sub"):
            # Adding a term to the score cancels nothing, unless the score holds one like it.
            needs.magnified.update(operands[0] & operands[1] if "score" in node.reads else tables)
        if source.op == "lookup":
            tables = {source.value}
        carried[node] = tables if node.type == "float" else set()
    return needs
