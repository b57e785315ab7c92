"""Stand-ins for numbers and tables, which record what numpy's operations do to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from attngen.base import checks, dtypes
from attngen.base.errors import InputError
from attngen.expr.evaluate import UFUNCS
from attngen.expr.node import (
    COMPARISONS,
    INT_MAX,
    SIGNATURES,
    Node,
    Type,
    apply,
    const,
    make,
    where,
)
from attngen.expr.rows import Row, columns_of

_WIDENING: tuple[Type, ...] = ("bool", "int", "float")
TABLE_FIX = (
    "Make it a table: add a keyword-only parameter, as in `def f(..., *, table)`, "
    'and pass `inputs={"table": array}`.'
)
OFFERED = (
    "arithmetic, comparisons, bit operations, .astype() and numpy's abs, minimum, maximum, clip, "
    "where, exp, exp2, log, log2, sqrt, sin, cos, tanh, floor and ceil, attngen.variants.erf, "
    "and sum, dot and linalg.norm of a row such as table[i, :3]"
)


def cast(node: Node, type: Type) -> Node:
    if node.type == type:
        return node
    if type == "bool":
        return apply("ne", node, 0 if node.type == "int" else 0.0)
    return apply(f"to_{type}", node)


def node_of(value: object) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, Row):
        raise InputError("a row stands where one number must. Reduce it, as np.sum does.")
    if isinstance(value, np.ndarray) and value.ndim > 0:
        raise InputError(f"an array of shape {value.shape} is captured. {TABLE_FIX}")
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    if isinstance(value, bool):
        return const(value)
    if isinstance(value, int | float):
        return const(int(value) if isinstance(value, int) else float(value))
    raise InputError(f"expected a number or a boolean, found {checks.shown(value)}.")


def _promoted(nodes: list[Node], allowed: tuple[Type, ...], op: str) -> list[Node]:
    widest = max(_WIDENING.index(node.type) for node in nodes)
    for type in _WIDENING[widest:]:
        if type in allowed:
            return [cast(node, type) for node in nodes]
    raise InputError(f"`{op}` does not take floats. Cast them with .astype(int).")


def _operate(op: str, *operands: object) -> "Symbol":
    nodes = list(map(node_of, operands))
    if all(node.type == "bool" for node in nodes):
        if op in ("add", "sub", "neg"):
            raise InputError(
                "adding or subtracting booleans means one thing in Python and another in numpy. "
                "Use | and ^ for logic, or .astype(int) to count."
            )
        op = {"mul": "and", "min": "and", "max": "or"}.get(op, op)
    if op in ("floor", "ceil") and nodes[0].type != "float":
        return Symbol(nodes[0])
    if op in COMPARISONS:
        nodes = _whole_constants_as_integers(nodes)
    nodes = _promoted(nodes, SIGNATURES[op][1], op)
    return Symbol(_power(*nodes) if op == "pow" else apply(op, *nodes))


def _whole_constants_as_integers(nodes: list[Node]) -> list[Node]:
    """`q_idx - kv_idx < 512.0` is then exact, and open to interval bounds."""

    def whole(node: Node) -> bool:
        return node.op == "const" and abs(node.value) <= INT_MAX and node.value == int(node.value)

    if all(node.type == "int" or whole(node) for node in nodes):
        return [const(int(node.value)) if node.op == "const" else node for node in nodes]
    return nodes


def _power(base: Node, exponent: Node) -> Node:
    if exponent.op == "const":
        power = exponent.value
        if base.type == "int" and power < 0:
            raise InputError("an integer is raised to a negative power. Make it a float first.")
        if power == 0.5:
            return apply("sqrt", base)
        if power in (1, 2, 3, 4):
            return base if power == 1 else _power(base, const(int(power) - 1)) * base
    if base.op == "const" and base.type == "float" and 0 < base.value < math.inf:
        logarithm = math.log2(base.value)
        # A base such as 10 has exact powers, which the rounded logarithm would miss.
        if logarithm.is_integer() or base.value * 256 % 1:
            return apply("exp2", exponent if logarithm == 1 else exponent * logarithm)
    return apply("pow", base, exponent)


def _where(condition: object, if_true: object, if_false: object) -> "Symbol":
    choices = _promoted([node_of(if_true), node_of(if_false)], _WIDENING, "where")
    return Symbol(where(cast(node_of(condition), "bool"), *choices))


def _clip(
    x: Any, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None
) -> Any:
    for op, limits in (("max", (a_min, min)), ("min", (a_max, max))):
        for limit in limits:
            x = x if limit is None else _operate(op, x, limit)
    return x


def _logical(op: str) -> Callable[..., "Symbol"]:
    return lambda *operands: Symbol(apply(op, *(cast(node_of(x), "bool") for x in operands)))


def _method(op: str, reflected: bool = False) -> Callable[..., "Symbol"]:
    def method(*operands: object) -> Any:
        if isinstance(operands[-1], Row):
            return NotImplemented
        return _operate(op, *(operands[::-1] if reflected else operands))

    return method


def _refuse_reduction(*args: Any, **kwargs: Any) -> NoReturn:
    raise InputError("a sum, dot product or norm takes a row whose end is given: table[i, :3].")


_NUMPY: dict[str, Callable[..., Any]] = {
    **{ufunc.__name__: _method(op) for op, ufunc in UFUNCS.items()},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    "erf": _method("erf"),
    **dict.fromkeys(("sum", "dot", "norm", "vector_norm"), _refuse_reduction),
    "fabs": lambda x: _operate("abs", Symbol(cast(node_of(x), "float"))),
    "square": lambda x: x * x,
    "positive": lambda x: x,
    "where": _where,
    "clip": _clip,
    "astype": lambda x, dtype: x.astype(dtype),
}


def _numpy_call(name: str, args: Any, kwargs: Any) -> Any:
    if any(isinstance(x, Row) for x in args):
        return NotImplemented
    if name not in _NUMPY:
        raise InputError(f"np.{name} is not available in kernels. They offer {OFFERED}.")
    return _NUMPY[name](*args, **kwargs)


class Symbol:
    """Stands for a number while a function is traced."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def node(self) -> Node:
        return self._node

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", True)
    __mod__, __rmod__ = _method("mod"), _method("mod", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __and__, __rand__ = _method("and"), _method("and", True)
    __or__, __ror__ = _method("or"), _method("or", True)
    __xor__, __rxor__ = _method("xor"), _method("xor", True)
    __lshift__, __rlshift__ = _method("shl"), _method("shl", True)
    __rshift__, __rrshift__ = _method("shr"), _method("shr", True)
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("not")
    clip = _clip

    def __getitem__(self, key: object) -> "Symbol":
        if not (isinstance(key, tuple) and not key):
            raise InputError("a single number is indexed. Check the table's rank.")
        return self

    def __pos__(self) -> "Symbol":
        return self

    def __divmod__(self, other: object) -> tuple["Symbol", "Symbol"]:
        return self // other, self % other

    def erf(self) -> "Symbol":
        return _operate("erf", self)

    def among(self, count: int) -> "Symbol":
        return Symbol(apply("among", self.node, count))

    @staticmethod
    def sloped(x: object, like: object) -> "Symbol":
        if (value := node_of(x)).type != "float":
            return Symbol(value)
        return Symbol(apply("sloped", value, cast(node_of(like), "float")))

    def astype(self, dtype: Any) -> "Symbol":
        name = dtypes.name_of(np.dtype(dtype))
        if name not in ("bool", "int32", "int64", "float32", "float64"):
            raise InputError(f"kernels have no {name}. Cast to bool, int or float.")
        return Symbol(cast(self.node, next(type for type in _WIDENING if name.startswith(type))))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _numpy_call(name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _numpy_call(function.__name__, args, kwargs)

    def __bool__(self) -> NoReturn:
        raise InputError(
            "Python's `if`, `and`, `or`, `not`, `min`, `max` and `a < b < c` need a value that "
            "only the kernel has. Write np.where(condition, x, y), (a) & (b), (a) | (b), ~(a), "
            "np.minimum or np.maximum."
        )

    def _refuse_conversion(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "a value that only the kernel has is used as a Python number. For math, use numpy's "
            "(np.exp, not math.exp); to cast, write x.astype(float) or x.astype(int). "
            f"If it indexes a captured array or list: {TABLE_FIX}"
        )

    __index__ = __int__ = __float__ = __array__ = _refuse_conversion


@dataclass(frozen=True, eq=False)
class TableSymbol(Symbol):
    """A table, with the indices that it has been given so far. All else is refused by `node`."""

    name: str
    type: Type
    rank: int
    indices: tuple[Node, ...] = ()

    @property
    def node(self) -> NoReturn:
        raise InputError(
            f"{self.name!r} has rank {self.rank}: give it {self.rank} indices. For a row, make the "
            "last one a slice with an end, such as :3."
        )

    def __getitem__(self, key: object) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, slice) for part in parts):
            if len(self.indices + parts) != self.rank or not isinstance(parts[-1], slice):
                raise InputError(f"only the last axis of {self.name!r} may be sliced.")
            *others, last = columns_of(parts[-1])
            # The claim gets a table refused that is too narrow, where an index would be clamped.
            columns = [*others, Symbol(const(last)).among(last + 1)]
            return Row(self[(*parts[:-1], column)] for column in columns)
        indices = self.indices + tuple(map(node_of, parts))
        if len(indices) > self.rank:
            raise InputError(f"{self.name!r} has rank {self.rank}, but {len(indices)} indices.")
        if any(index.type != "int" for index in indices):
            raise InputError(f"indices of {self.name!r} must be integers. Use .astype(int).")
        if len(indices) < self.rank:
            return TableSymbol(self.name, self.type, self.rank, indices)
        return Symbol(make("lookup", self.type, indices, self.name))

    def __iter__(self) -> NoReturn:
        raise InputError(f"{self.name!r} has no length until the kernel runs. Index it instead.")
