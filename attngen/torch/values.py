"""Tensors whose elements are expressions: broadcasting, indexing, reshaping and reducing them.

A FlexAttention function may take a whole row of a table and reduce it. Each element is worked out
on demand, so a row costs nothing until it is used, and a reduction is unrolled.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from attngen.base.errors import InputError
from attngen.expr.node import ZERO, Node, Type, const, where
from attngen.expr.rows import MOST_UNROLLED, in_halves

Index = tuple[Node, ...]


class Value:
    def __init__(self, shape: Sequence[int], at: Callable[[Index], Node]) -> None:
        """`at` takes one index an axis. A negative one counts from the end."""
        self.shape, self.at = tuple(shape), cache(at)
        # Now, so that an error is raised in the line of the user's function that causes it.
        self.type: Type = self.at((ZERO,) * len(self.shape)).type

    def axis(self, dim: int, extra: int = 0) -> int:
        rank = max(len(self.shape) + extra, 1)
        if not -rank <= dim < rank:
            raise InputError(f"a tensor of shape {self.shape} has no axis {dim}.")
        return dim % rank


def scalar(node: Node) -> Value:
    return Value((), lambda index: node)


def broadcast(function: Callable[..., Node], operands: Sequence[Value]) -> Value:
    """`function` of the operands' elements."""
    shape = _common_shape(operands)
    return Value(shape, lambda index: function(*(_stretched(x, index) for x in operands)))


def _common_shape(operands: Sequence[Value]) -> list[int]:
    shape = []
    for sizes in itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1):
        others = [size for size in sizes if size != 1] or [1]
        if any(size != others[0] for size in others):
            raise InputError(f"the shapes {[x.shape for x in operands]} do not broadcast.")
        shape.append(others[0])
    return shape[::-1]


def _stretched(x: Value, index: Index) -> Node:
    own = zip(index[len(index) - len(x.shape) :], x.shape, strict=True)
    return x.at(tuple(ZERO if size == 1 else i for i, size in own))


def _from_start(i: Node, size: int) -> Node:
    return where(i < 0, i + int(size), i)


def indexed(x: Value, key: Any) -> Value:
    """`x[key]`, for integers, integer tensors, slices, None and an ellipsis."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if isinstance(key, list):
        raise InputError("a list is used as an index. Use a tuple, or a tensor.")
    spare = len(x.shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0:
        raise InputError(f"a tensor of shape {x.shape} has too many indices.")
    gap = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * spare
    # Tensors of indices broadcast together. Their axes stand where they do, or first if apart.
    others = [part for part in parts if type(part) is not int]
    places = [n for n, part in enumerate(others) if isinstance(part, Value)]
    shared = _common_shape([others[n] for n in places])
    start = places[0] if places and places[-1] - places[0] < len(places) else 0
    parts = [scalar(const(part)) if type(part) is int else part for part in parts]
    for part in parts:
        if not (part is None or isinstance(part, slice) or getattr(part, "type", None) == "int"):
            raise InputError("indices must be integers. Cast them with .long().")

    sizes = iter(x.shape)
    paired = [(part, 1 if part is None else next(sizes)) for part in parts]
    kept = [_length(part, size) for part, size in paired if not isinstance(part, Value)]

    def at(index: Index) -> Node:
        chosen = index[start : start + len(shared)]
        rest = iter(index[:start] + index[start + len(shared) :])
        inner = []
        for part, size in paired:
            if isinstance(part, Value):
                inner.append(_stretched(part, chosen))
                continue
            i = next(rest)
            if part == slice(None):
                inner.append(i)
            elif part is not None:
                span = range(int(size))[part]
                inner.append(_from_start(i, len(span)) * span.step + span.start)
        return x.at(tuple(inner))

    return Value(kept[:start] + shared + kept[start:], at)


def _length(part: slice | None, size: int) -> int:
    if part is None or part == slice(None):
        return size
    if any(isinstance(end, Value) for end in (part.start, part.stop, part.step)):
        raise InputError("a slice has an end that only the kernel knows.")
    return len(range(int(size))[part])


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    total = int(math.prod(x.shape))
    known = math.prod(int(size) for size in shape if size != -1)
    sizes = [total // max(known, 1) if size == -1 else int(size) for size in shape]
    if math.prod(sizes) != total:
        raise InputError(f"a tensor of shape {x.shape} cannot take the shape {tuple(shape)}.")

    def at(index: Index) -> Node:
        flat, inner = ZERO, []
        for i, size in zip(index, sizes, strict=True):
            flat = flat * size + _from_start(i, size)
        for size in map(int, x.shape[::-1]):
            inner.append(flat % size)
            flat = flat // size
        return x.at(tuple(inner[::-1]))

    return Value(sizes, at)


def stacked(parts: Sequence[Value], dim: int) -> Value:
    """The parts must share one type."""
    axis, shape = parts[0].axis(dim, extra=1), _common_shape(parts)

    def at(index: Index) -> Node:
        i, rest = _from_start(index[axis], len(parts)), index[:axis] + index[axis + 1 :]
        result = _stretched(parts[-1], rest)
        for n in reversed(range(len(parts) - 1)):
            result = where(i <= n, _stretched(parts[n], rest), result)
        return result

    return Value([*shape[:axis], len(parts), *shape[axis:]], at)


def reduced_axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted({x.axis(d) for d in dims}) if x.shape else []


def reduced(x: Value, join: Callable[[Node, Node], Node], axes: list[int], keepdim: bool) -> Value:
    sizes = [int(x.shape[axis]) for axis in axes]
    if not 0 < math.prod(sizes) <= MOST_UNROLLED:
        raise InputError(
            f"a reduction covers {math.prod(sizes)} elements. Kernels unroll it for every pair, "
            f"so it may cover 1 to {MOST_UNROLLED}."
        )
    kept = [axis for axis in range(len(x.shape)) if keepdim or axis not in axes]

    def at(index: Index) -> Node:
        outer, terms = dict(zip(kept, index, strict=True)), []
        for inner in itertools.product(*map(range, sizes)):
            full = outer | dict(zip(axes, map(const, inner), strict=True))
            terms.append(x.at(tuple(full[axis] for axis in range(len(x.shape)))))
        return in_halves(join, terms)

    return Value([1 if axis in axes else x.shape[axis] for axis in kept], at)
