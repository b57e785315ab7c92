"""A few entries of a table side by side, as in `table[i, :3]`, and the sums and norms of them."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from attngen.base import checks
from attngen.base.errors import InputError
from attngen.expr.evaluate import erf

MOST_UNROLLED = 512
Step = Callable[..., Any]
_T = TypeVar("_T")


class Row(np.lib.mixins.NDArrayOperatorsMixin):
    """To a function it is an array with one axis, whether its entries are symbols or numbers."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = tuple(entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __getitem__(self, key: Any) -> Any:
        return Row(self._entries[key]) if isinstance(key, slice) else self._entries[key]

    def __bool__(self) -> bool:
        raise InputError("a row is used as a condition. Reduce it, and write np.where.")

    def astype(self, dtype: Any) -> "Row":
        return Row(x.astype(dtype) for x in self)

    def erf(self) -> "Row":
        return Row(map(erf, self))

    def sum(self, axis: int | None = None) -> Any:
        _check_axis(axis)
        # Adding 0 makes integers of booleans, which are then counted.
        return in_halves(np.add, [x + 0 for x in self])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)
        if method != "__call__":
            raise InputError(f"np.{ufunc.__name__}.{method} does not take a row. Use np.sum.")
        return _dot(*args) if ufunc is np.matmul else each(ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _FUNCTIONS:
            raise InputError(
                f"np.{function.__name__} does not take a row. np.sum, np.dot and np.linalg.norm "
                "do, as does all that works entry by entry."
            )
        return _FUNCTIONS[function](*args, **kwargs)


def columns_of(key: slice) -> range:
    ends = (0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step)
    if not all(isinstance(end, int | np.integer) and end >= 0 for end in ends) or not ends[2]:
        raise InputError(
            "a table's sizes are not known until the kernel runs, so a slice needs a constant end, "
            "and none of its numbers may be negative. Write table[i, :3]."
        )
    if not 0 < len(span := range(*ends)) <= MOST_UNROLLED:
        raise InputError(f"a row may have 1 to {MOST_UNROLLED} entries; found {len(span)}.")
    return span


def each(function: Step, *operands: Any, **options: Any) -> Row:
    """`function` entry by entry. An operand that is no row goes with every entry."""
    lengths = {len(x) for x in operands if isinstance(x, Row)}
    if len(lengths) > 1:
        raise InputError(f"rows of the lengths {sorted(lengths)} are combined.")
    return Row(
        function(*(x[i] if isinstance(x, Row) else x for x in operands), **options)
        for i in range(lengths.pop())
    )


def in_halves(join: Callable[[_T, _T], _T], terms: list[_T]) -> _T:
    """A chain would be nested too deep."""
    if (half := len(terms) // 2) == 0:
        return terms[0]
    return join(in_halves(join, terms[:half]), in_halves(join, terms[half:]))


def norm_steps(order: Any) -> tuple[Step, Step, Step]:
    """What a norm does to each entry, how it joins two of those, and what it does to the total."""
    if isinstance(order, bool) or not isinstance(order, int | float) or math.isnan(order):
        raise InputError(f"a norm's order must be a constant number; found {checks.shown(order)}.")
    if order == 0:
        return lambda x: (x != 0).astype(float), np.add, np.positive
    if order == 1 or math.isinf(order):
        join = np.add if order == 1 else np.maximum if order > 0 else np.minimum
        return np.fabs, join, np.positive

    def root(total: Any) -> Any:
        # A root has no slope at 0, which is every point's distance from itself.
        norm = np.where(total == 0, 1.0, total) ** (1 / order)
        # With a negative order, one entry of 0 makes the total infinite and the norm 0.
        return np.where(total == 0 if order > 0 else (total == 0) | (norm == 0), 0.0, norm)

    return lambda x: (x.astype(float) if order == 2 else np.fabs(x)) ** order, np.add, root


def _norm(x: Row, ord: Any = None, axis: int | None = None) -> Any:
    _check_axis(axis)
    term, join, finish = norm_steps(2 if ord is None else ord)
    return finish(in_halves(join, list(map(term, x))))


def _dot(a: Any, b: Any) -> Any:
    if not (isinstance(a, Row) and isinstance(b, Row)):
        raise InputError("a dot product takes two rows, such as table[i, :3].")
    return each(np.multiply, a, b).sum()


def _check_axis(axis: object) -> None:
    if axis not in (None, 0, -1):
        raise InputError(f"a row has one axis, and so no axis {checks.shown(axis)}.")


_FUNCTIONS: dict[Any, Step] = {
    np.sum: Row.sum,
    np.dot: _dot,
    np.linalg.norm: _norm,
    np.linalg.vector_norm: lambda x, *, axis=None, ord=2: _norm(x, ord, axis),
    np.where: lambda *operands: each(np.where, *operands),
    np.clip: lambda *operands, **limits: each(np.clip, *operands, **limits),
}
