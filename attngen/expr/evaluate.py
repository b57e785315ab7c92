"""Evaluate expressions with numpy, in 64 bits. On symbols, this traces them anew."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from attngen.expr.lists import listed
from attngen.expr.node import Node, walk

_erf = np.vectorize(math.erf, otypes=[np.float64])


def erf(x: Any) -> Any:
    return x.erf() if hasattr(x, "erf") else _erf(x)


def among(x: Any, count: int) -> Any:
    return x.among(count) if hasattr(type(x), "among") else x


def sloped(x: Any, like: Any) -> Any:
    """`x`, with the slope of `like`. Only symbols and numbers that carry slopes can tell."""
    carrier = next((type(y) for y in (x, like) if hasattr(type(y), "sloped")), None)
    return x if carrier is None else carrier.sloped(x, like)


def _cast(dtype: type) -> Callable[[Any], Any]:
    return lambda x: (x if hasattr(x, "astype") else np.asarray(x)).astype(dtype)


def floor_divide(a: Any, b: Any) -> Any:
    return np.where(b == 0, 0, np.floor_divide(a, b))


def remainder(a: Any, b: Any) -> Any:
    return np.where(b == 0, 0, np.remainder(a, b))


# The numpy function that each operation stands for.
UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power,
    "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.absolute,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift,
    "exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "sqrt": np.sqrt,
    "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "floor": np.floor, "ceil": np.ceil,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **UFUNCS,
    "floordiv": floor_divide,
    "mod": remainder,
    "erf": erf,
    "among": among,
    "sloped": sloped,
    "where": np.where,
    "to_int": _cast(np.int64),
    "to_float": _cast(np.float64),
}


def evaluate(
    root: Node, variables: Mapping[str, Any], tables: Mapping[str, Any], floats: type | None = None
) -> Any:
    """`root` for these values, with numpy's broadcasting. Each step is rounded to `floats`."""
    done: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node in walk(root):
            args = [done[arg] for arg in node.args]
            if node.op == "const":
                done[node] = node.value
            elif node.op == "var":
                done[node] = variables[node.value]
            elif node.op in ("lookup", "load"):
                table = tables[node.value]
                done[node] = table[tuple(args)] if args else table
            elif node.op == "listed":
                entries, counts = (tables[x.value] for x in node.args[:2])
                place = tuple(done[index] for index in node.args[1].args)
                done[node] = listed(entries, counts, place, args[2], node.value)
            else:
                done[node] = _FUNCTIONS[node.op](*args)
            if floats and node.type == "float":
                done[node] = np.asarray(done[node], floats)
    return done[root]
