"""Typed expression nodes. Equal expressions are one object, so `is` compares structure."""

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, Literal, TypeAlias

Type = Literal["bool", "int", "float"]
Operand: TypeAlias = "Node | bool | int | float"

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

_NUMBERS: tuple[Type, ...] = ("int", "float")
_BITS: tuple[Type, ...] = ("bool", "int")
# For each operation: how many operands it has, and the types that they may share.
SIGNATURES: dict[str, tuple[int, tuple[Type, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "mod", "pow", "min", "max"), (2, _NUMBERS)),
    **dict.fromkeys(COMPARISONS, (2, _NUMBERS)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS)),
    **dict.fromkeys(("shl", "shr"), (2, ("int",))),
    # Its first operand, with the claim that this counts as many things as the second says.
    "among": (2, ("int",)),
    # Its first operand, with the slope of its second, whose value is never needed.
    "sloped": (2, ("float",)),
    **dict.fromkeys(("exp", "exp2", "log", "log2", "sqrt", "floor", "ceil"), (1, ("float",))),
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), (1, ("float",))),
    "not": (1, _BITS),
    "div": (2, ("float",)),
    "to_int": (1, ("bool", "float")),
    "to_float": (1, _BITS),
    "where": (3, ("bool", "int", "float")),
}


def _binary(op: str) -> Callable[["Node", Operand], "Node"]:
    return lambda left, right: apply(op, left, right)


class Node:
    """An operation on `args`, or a leaf.

    `value` is the number of a "const", the name of a "var", and the array's name for a "lookup"
    (one index an axis, as users write it) or a "load" (one flat offset, as kernels do it).
    expr/lists.py explains "listed".
    """

    __slots__ = ("__weakref__", "args", "depth", "op", "reads", "type", "value")

    def __init__(self, op: str, type: Type, args: tuple["Node", ...], value: Any) -> None:
        self.op, self.type, self.args, self.value = op, type, args, value
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        own = frozenset([value] if op == "var" else [])
        self.reads: frozenset[str] = own.union(*(arg.reads for arg in args))

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.op, self.type, self.args, self.value)

    __add__ = _binary("add")
    __sub__ = _binary("sub")
    __mul__ = _binary("mul")
    __floordiv__ = _binary("floordiv")
    __mod__ = _binary("mod")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _binary("gt")
    __ge__ = _binary("ge")

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __invert__(self) -> "Node":
        return apply("not", self)


_interned: "weakref.WeakValueDictionary[object, Node]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


def make(op: str, type: Type, args: tuple[Node, ...] = (), value: Any = None) -> Node:
    # repr, because 1, 1.0 and True are equal as keys, and NaN is unequal to itself.
    key = (op, type, tuple(map(id, args)), repr(value))
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node(op, type, args, value)
    return node


def const(value: bool | int | float) -> Node:
    kind: Type = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
    return make("const", kind, value=value)


def var(name: str, type: Type = "int") -> Node:
    return make("var", type, value=name)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)

# What a user's function is called with.
SCORE = var("score", "float")
BATCH, HEAD, Q_IDX, KV_IDX = var("b"), var("h"), var("q_idx"), var("kv_idx")


def apply(op: str, *operands: Operand) -> Node:
    """The node for `op`, folded where that is exact. Operand types must already agree."""
    args = tuple(x if isinstance(x, Node) else const(x) for x in operands)
    count, allowed = SIGNATURES[op]
    shared = args[1:] if op == "where" else args
    kinds = {arg.type for arg in shared}
    if len(args) != count or len(kinds) != 1 or not kinds <= set(allowed):
        raise TypeError(f"{op} does not take ({', '.join(arg.type for arg in args)})")
    if op == "where" and args[0].type != "bool":
        raise TypeError(f"where takes a bool condition, not {args[0].type}")
    if op == "among" and args[1].op != "const":
        raise TypeError("among takes a constant count")
    result: Type = "bool" if op in COMPARISONS else _CASTS.get(op, shared[0].type)
    return _fold(op, args) or make(op, result, args)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return apply("where", condition, if_true, if_false)


def minimum(a: Operand, b: Operand) -> Node:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Node:
    return apply("max", a, b)


def clamp(x: Node, low: Operand, high: Operand) -> Node:
    return minimum(maximum(x, low), high)


_CASTS: dict[str, Type] = {"to_int": "int", "to_float": "float"}
_EXACT: dict[str, Callable[..., Any]] = {
    **{
        op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda a: (not a) if isinstance(a, bool) else ~a,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "to_int": int,
    "to_float": float,
}
_NEUTRAL = {"add": ZERO, "sub": ZERO, "mul": ONE, "floordiv": ONE, "and": TRUE, "or": FALSE}
_ABSORBING = {"mul": ZERO, "and": FALSE, "or": TRUE}


def _fold(op: str, args: tuple[Node, ...]) -> Node | None:
    if op in _EXACT and all(arg.op == "const" and arg.type != "float" for arg in args):
        return const(_EXACT[op](*(arg.value for arg in args)))
    if op == "where":
        condition, if_true, if_false = args
        if condition is TRUE or if_true is if_false:
            return if_true
        return if_false if condition is FALSE else None
    if op == "not" and args[0].op == "not":
        return args[0].args[0]
    if len(args) != 2:
        return None
    a, b = args
    if b is _NEUTRAL.get(op) or (a is b and op in ("min", "max", "and", "or")):
        return a
    if a is _NEUTRAL.get(op) and op not in ("sub", "floordiv"):
        return b
    return _ABSORBING[op] if _ABSORBING.get(op) in args else None


def walk(*roots: Node, into: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each distinct node under `roots`, operands first. What `into` refuses is a leaf."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if into is None or into(node):
                stack.extend((arg, False) for arg in reversed(node.args))


def rewrite(root: Node, rule: Callable[[Node], Node]) -> Node:
    """Rebuild `root` from the leaves up, passing each node through `rule`."""
    done: dict[Node, Node] = {}
    for node in walk(root):
        args = tuple(done[arg] for arg in node.args)
        if node.op in SIGNATURES:
            done[node] = rule(apply(node.op, *args))
        else:
            done[node] = rule(make(node.op, node.type, args, node.value))
    return done[root]


def without_claims(root: Node) -> Node:
    """What `root` computes, which no "among" changes."""
    return rewrite(root, lambda node: node.args[0] if node.op == "among" else node)


def values_only(root: Node) -> Node:
    """`root` without the parts that only say what its slopes are."""
    if all(node.op != "sloped" for node in walk(root)):
        return root
    return rewrite(root, lambda node: node.args[0] if node.op == "sloped" else node)


def terms(node: Node, op: str) -> list[Node]:
    """The distinct operands of a chain of `op`: [a, b, c] for (a & b) & c."""
    return [term for term in walk(node, into=lambda x: x.op == op) if term.op != op]


def chain(op: str, nodes: Iterable[Node]) -> Node:
    """The inverse of `terms`, for an `op` that has a neutral element."""
    return reduce(_binary(op), nodes, _NEUTRAL[op])
