"""Apply a torch operation, given by its name, to tensors of expressions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from attngen.base.errors import InputError
from attngen.expr.node import Node, Type, const, make
from attngen.expr.rows import norm_steps
from attngen.expr.symbols import Symbol, cast
from attngen.torch import values
from attngen.torch.elementwise import ELEMENTWISE, Operation
from attngen.torch.values import Value

_PYTHON_TYPES: dict[Any, Type] = {bool: "bool", int: "int", float: "float"}


def perform(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
    if name not in OPERATIONS:
        raise unavailable(name)
    if kwargs.pop("inplace", False) or kwargs.pop("out", None) is not None:
        raise InputError(f"`{name}` works in place. Use its result instead.")
    first = next(
        (key for key in ("condition", "input", "tensors", "data", "x", "A") if key in kwargs), None
    )
    if first and not args:
        args = [kwargs.pop(first)]
    result: Value = OPERATIONS[name](*args, **kwargs)
    return result


def unavailable(name: str) -> InputError:
    return InputError(
        f"torch's `{name}` is not available in kernels. They offer arithmetic, comparisons, "
        "bit operations, where, clamp, exp, log, sin, cos, tanh and the common activations, "
        "indexing, and short reductions. Compute anything else beforehand, and index the result."
    )


def kind_of(dtype: Any) -> Type:
    """The type in which kernels hold values of this torch type."""
    if dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    if dtype.is_complex:
        raise InputError(f"kernels have no {dtype}.")
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def _elementwise(operation: Operation, *args: Any, **kwargs: Any) -> Value:
    operands = [*args, *kwargs.values()]

    def element(*nodes: Node) -> Node:
        symbols = map(Symbol, nodes)
        given = [next(symbols) if isinstance(x, Value) else x for x in operands]
        result = operation(
            *given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True))
        )
        return result.node if isinstance(result, Symbol) else const(result.item())

    return values.broadcast(element, [x for x in operands if isinstance(x, Value)])


def _cast(x: Value, kind: Type) -> Value:
    def element(node: Node) -> Node:
        if node.op == "const" and math.isfinite(node.value):
            return const({"bool": bool, "int": int, "float": float}[kind](node.value))
        return cast(node, kind)

    return x if x.type == kind else values.broadcast(element, [x])


def _to(x: Value, *args: Any, **kwargs: Any) -> Value:
    """Devices and memory formats mean nothing inside a kernel."""
    for target in (*args, *kwargs.values()):
        if isinstance(target, Value):
            return _cast(x, target.type)
        if isinstance(target, torch.dtype | type):
            return _cast(x, kind_of(target))
    return x


def _type(x: Value, dtype: Any = None, non_blocking: bool = False) -> Value:
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"`type` takes a dtype here, such as torch.int32; found {dtype!r}.")
    return _to(x, dtype)


def _constant(data: Any, dtype: Any = None, *_: Any, **options: Any) -> Value:
    if isinstance(data, list | tuple):
        data = _stack([_constant(item) for item in data])
    elif isinstance(data, int | float):
        data = values.scalar(const(data))
    elif not isinstance(data, Value):
        raise InputError(f"a tensor is made of {type(data).__name__}. Give it numbers.")
    return _to(data, dtype)


def _full(size: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Value:
    element = _constant(fill_value, dtype).at(())
    return Value(size, lambda index: element)


def _new_full(x: Value, size: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Value:
    return _full(size, fill_value, dtype) if dtype else _cast(_full(size, fill_value), x.type)


def _shape(sizes: tuple[Any, ...], size: Any = ()) -> Sequence[int]:
    """`f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))` mean the same."""
    shape: Sequence[int] = sizes[0] if sizes and isinstance(sizes[0], Sequence) else sizes or size
    return shape


def _filled_with(word: str, fill: float) -> dict[str, Operation]:
    return {
        word: lambda *sizes, size=(), **kw: _full(_shape(sizes, size), fill, **kw),
        f"new_{word}": lambda x, *sizes, size=(), **kw: _new_full(
            x, _shape(sizes, size), fill, **kw
        ),
        f"{word}_like": lambda x, **kw: _new_full(x, x.shape, fill, **kw),
    }


def _arange(*ends: int, dtype: Any = None, **options: Any) -> Value:
    span = range(*ends)
    return _to(Value([len(span)], lambda i: i[0] % len(span) * span.step + span.start), dtype)


def _reduce(how: str | Operation, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    operation = ELEMENTWISE[how] if isinstance(how, str) else how

    def join(a: Node, b: Node) -> Node:
        node: Node = operation(Symbol(a), Symbol(b)).node
        return node

    return values.reduced(x, join, values.reduced_axes(x, dim), keepdim)


def _extremum(how: str | Operation, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    """The entries that equal it share its slope evenly, which a tree of comparisons would not."""
    found = _reduce(how, x, dim, keepdim)
    if x.type != "float":
        return found
    is_tied = _elementwise(ELEMENTWISE["eq"], x, _reduce(how, x, dim, keepdim=True))
    total = _reduce("add", _elementwise(np.where, is_tied, x, 0.0), dim, keepdim)
    count = _reduce("add", _cast(is_tied, "float"), dim, keepdim)
    return _elementwise(Symbol.sloped, found, _elementwise(np.divide, total, count))


def _total(name: str, x: Value, *args: Any, dtype: Any = None, **kwargs: Any) -> Value:
    x = _to(x, dtype)
    return _reduce(name, _cast(x, "int") if x.type == "bool" else x, *args, **kwargs)


def _mean(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    count = math.prod(int(x.shape[axis]) for axis in values.reduced_axes(x, dim))
    return _elementwise(ELEMENTWISE["div"], _total("add", x, dim, keepdim), count)


def _vector_norm(
    x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    term, join, finish = norm_steps(ord)
    reduce = _extremum if math.isinf(ord) else _reduce
    return _elementwise(finish, reduce(join, _elementwise(term, x), dim, keepdim))


def _norm(
    x: Value, p: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    return _vector_norm(x, 2 if p in (None, "fro") else p, dim, keepdim)


def _linalg_norm(
    x: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    if ord not in (None, "fro") and len(values.reduced_axes(x, dim)) > 1:
        raise InputError("kernels have no matrix norm but Frobenius's. Use `vector_norm`.")
    return _norm(x, ord, dim, keepdim)


def _extreme(name: str, x: Value, other: Any = None, **kwargs: Any) -> Value:
    if isinstance(other, Value):
        return _elementwise(ELEMENTWISE[name], x, other)
    if other is not None or kwargs:
        raise InputError(f"`{name[:3]}` along an axis gives indices too. Use `a{name[:3]}`.")
    return _extremum(name, x)


def _matmul(x: Value, other: Value) -> Value:
    inner = -2 if len(other.shape) > 1 else -1
    if not x.shape or not other.shape or x.shape[-1] != other.shape[inner]:
        raise InputError(f"tensors of the shapes {x.shape} and {other.shape} have no product.")
    if inner == -2:
        other = _unsqueeze(other, -3) if len(x.shape) > 1 else other
        x = _unsqueeze(x, -1)
    return _total("add", _elementwise(ELEMENTWISE["mul"], x, other), inner)


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _total("add", _elementwise(ELEMENTWISE["mul"], _unsqueeze(x, -2), weight), -1)
    return product if bias is None else _elementwise(ELEMENTWISE["add"], product, bias)


def _embedding(x: Value, weight: Value, padding_idx: Any = None, *rest: Any, **kw: Any) -> Value:
    if (rest[0] if rest else kw.get("max_norm")) is not None:
        raise InputError("an embedding with max_norm changes its weights, which no kernel can.")
    rows = values.indexed(weight, x)
    if padding_idx is None:
        return rows
    # The row for padding is read, and never learns.
    is_padding = _elementwise(lambda i, at: i == at % int(weight.shape[0]), x, padding_idx)
    like = _elementwise(np.where, _unsqueeze(is_padding, -1), 0.0, rows)
    return _elementwise(Symbol.sloped, rows, like)


def _unsqueeze(x: Value, dim: int) -> Value:
    return values.indexed(x, (*[slice(None)] * x.axis(dim, extra=1), None))


def _squeeze(x: Value, dim: Any = None) -> Value:
    axes = values.reduced_axes(x, dim)
    key = [0 if axis in axes and size == 1 else slice(None) for axis, size in enumerate(x.shape)]
    return values.indexed(x, tuple(key))


def _select(x: Value, dim: int, index: Any) -> Value:
    return values.indexed(x, (*[slice(None)] * x.axis(dim), index))


def _stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    widest = max((x.type for x in tensors), key=["bool", "int", "float"].index)
    return values.stacked([_cast(x, widest) for x in tensors], dim)


def _listed(first: Value, count: Value, kv_idx: Value, keys: int, is_short: bool) -> Value:
    def test(*operands: Node) -> Node:
        return make("listed", "bool", (*operands, *(const(True),) * is_short), keys)

    return values.broadcast(test, [first, count, kv_idx])


_CASTS: dict[str, Type] = {
    "bool": "bool",
    **dict.fromkeys(("int", "long"), "int"),
    **dict.fromkeys(("float", "double", "half", "bfloat16"), "float"),
}
# torch.compile writes `detach_` after `torch.tensor` of a number that changes.
_UNCHANGING = ("clone", "detach", "detach_", "contiguous", "cpu", "cuda")
# Those that make a tensor of Python numbers.
FACTORIES: dict[str, Operation] = {
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor"), _constant),
    "full": _full,
    "new_full": _new_full,
    "full_like": lambda x, fill_value, **kw: _new_full(x, x.shape, fill_value, **kw),
    "new_tensor": lambda x, data, dtype=None, **kw: _constant(data, dtype or x),
    "arange": _arange,
    **_filled_with("zeros", 0.0),
    **_filled_with("ones", 1.0),
}
OPERATIONS: dict[str, Operation] = {
    **{name: partial(_elementwise, operation) for name, operation in ELEMENTWISE.items()},
    **{name: partial(_cast, kind=kind) for name, kind in _CASTS.items()},
    **FACTORIES,
    **dict.fromkeys(("to", "type_as"), _to),
    "type": _type,
    **dict.fromkeys(_UNCHANGING, lambda x, *args, **kw: x),
    "getitem": values.indexed,
    "index": lambda x, indices: values.indexed(
        x, tuple(slice(None) if index is None else index for index in indices)
    ),
    "select": _select,
    "embedding": _embedding,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    **dict.fromkeys(("view", "reshape"), lambda x, *sizes: values.reshaped(x, _shape(sizes))),
    "flatten": lambda x: values.reshaped(x, [-1]),
    "stack": _stack,
    "sum": partial(_total, "add"),
    "prod": partial(_total, "mul"),
    "mean": _mean,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "any": lambda x, *args, **kw: _reduce("or", _cast(x, "bool"), *args, **kw),
    "all": lambda x, *args, **kw: _reduce("and", _cast(x, "bool"), *args, **kw),
    "amin": partial(_extremum, "minimum"),
    "amax": partial(_extremum, "maximum"),
    "min": partial(_extreme, "minimum"),
    "max": partial(_extreme, "maximum"),
    **dict.fromkeys(("matmul", "dot", "mv"), _matmul),
    "linear": _linear,
    "_listed": _listed,
}
