"""Differentiate an expression, by one table of rules."""

import math
from collections.abc import Callable

from attngen.base.errors import UnsupportedError
from attngen.expr.node import Node, apply, const, walk, where

NO_SLOPE, UNIT_SLOPE = const(0.0), const(1.0)
_LOG_2 = math.log(2)


def _share_of_larger(a: Node, b: Node) -> Node:
    """A tie is shared evenly, as in torch."""
    return where(a > b, 1.0, where(a < b, 0.0, 0.5))


def _is_zero(x: Node) -> Node:
    return apply("eq", x, 0.0)


# From an operation's result and operands, to its slope along each operand.
RULES: dict[str, Callable[..., tuple[Node | float, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (apply("div", 1.0, b), -apply("div", y, b)),
    "floordiv": lambda y, a, b: (0.0, 0.0),
    "mod": lambda y, a, b: (where(_is_zero(b), 0.0, 1.0), -(a // b)),
    "pow": lambda y, a, b: (
        where(_is_zero(b), 0.0, b * apply("pow", a, b - 1.0)),
        where(_is_zero(a), 0.0, y * apply("log", a)),
    ),
    "min": lambda y, a, b: (_share_of_larger(b, a), _share_of_larger(a, b)),
    "max": lambda y, a, b: (_share_of_larger(a, b), _share_of_larger(b, a)),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0)),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * _LOG_2,),
    "log": lambda y, x: (apply("div", 1.0, x),),
    "log2": lambda y, x: (apply("div", 1 / _LOG_2, x),),
    "sqrt": lambda y, x: (apply("div", 0.5, y),),
    "sin": lambda y, x: (apply("cos", x),),
    "cos": lambda y, x: (-apply("sin", x),),
    "tanh": lambda y, x: (UNIT_SLOPE - y * y,),
    "erf": lambda y, x: (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "floor": lambda y, x: (0.0,),
    "ceil": lambda y, x: (0.0,),
    "sloped": lambda y, x, like: (0.0, 1.0),
}
# Finite operands never give these a slope that is not finite.
_TAME = ("add", "sub", "mul", "min", "max", "neg", "abs", "sin", "cos", "tanh", "erf", "sloped")


def derivative(root: Node, source: Node) -> Node:
    """The slope of `root` along `source`, a float variable or an element of a table."""
    slopes = {source: UNIT_SLOPE}
    for node in walk(root):
        if node.type != "float" or slopes.keys().isdisjoint(node.args):
            continue
        inner = [slopes.get(arg, NO_SLOPE) for arg in node.args]
        # Choosing keeps a NaN in the other branch out, where a product with zero would not.
        slope = where(node.args[0], *inner[1:]) if node.op == "where" else _chained(node, inner)
        if slope is not NO_SLOPE:
            slopes[node] = slope
    return slopes.get(root, NO_SLOPE)


def _chained(node: Node, inner: list[Node]) -> Node:
    if node.op not in RULES:
        raise UnsupportedError(f"attngen has no derivative for `{node.op}`.")
    terms = []
    for rule, slope in zip(RULES[node.op](node, *node.args), inner, strict=True):
        outer = rule if isinstance(rule, Node) else const(rule)
        if NO_SLOPE in (outer, slope):
            continue
        term = slope if outer is UNIT_SLOPE else outer if slope is UNIT_SLOPE else outer * slope
        # In sqrt(max(x, 0)), a flat stretch meets an infinite slope.
        may_clash = node.op not in _TAME and slope.op not in ("const", "var")
        terms.append(where(_is_zero(slope), 0.0, term) if may_clash else term)
    return sum(terms[1:], terms[0]) if terms else NO_SLOPE
