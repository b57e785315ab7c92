"""The slopes of a user's own function, from calling it on numbers that carry theirs along.

A smooth step's slope is read off its value at a point just beside the real axis. So this shares no
rule with expr/derivative.py.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.expr.evaluate import erf
from attngen.expr.numbers import as_table
from attngen.expr.rows import Row

SCORE = -1
_STEP = 1e-100
# For the steps that have corners: the slope along operand number `n`.
_PIECEWISE: dict[np.ufunc, Callable[..., Any]] = {
    np.absolute: lambda n, x: np.sign(x),
    np.fabs: lambda n, x: np.sign(x),
    np.floor: lambda n, x: 0.0,
    np.ceil: lambda n, x: 0.0,
    np.floor_divide: lambda n, a, b: 0.0,
    np.maximum: lambda n, *pair: (pair[n] > pair[1 - n]) + (pair[0] == pair[1]) / 2,
    np.minimum: lambda n, *pair: (pair[n] < pair[1 - n]) + (pair[0] == pair[1]) / 2,
    np.remainder: lambda n, a, b: np.where(b == 0, 0, -(a // b) if n else 1),
}


class _Dual(np.lib.mixins.NDArrayOperatorsMixin):
    """Values, with their slope along the score and along each lookup, by its number."""

    def __init__(self, values: Any, slopes: Mapping[int, Any] | None = None) -> None:
        self.values, self.slopes = values, slopes or {}

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if not all(map(_is_number, operands)):
            return NotImplemented
        values = list(map(_values, operands))
        return _chained(ufunc(*values), operands, lambda n: _slope(ufunc, n, values))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not all(map(_is_number, args)):
            return NotImplemented
        if function is not np.where:
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        condition, *choices = map(_values, args)
        a, b = (x.slopes if isinstance(x, _Dual) else {} for x in args[1:])
        chosen = np.asarray(condition)
        slopes = {n: np.where(chosen, a.get(n, 0.0), b.get(n, 0.0)) for n in {*a, *b}}
        return _Dual(np.where(condition, *choices), slopes)

    def __getitem__(self, key: tuple[()]) -> "_Dual":
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def astype(self, dtype: Any) -> "_Dual":
        return _chained(self.values.astype(dtype), [self], lambda n: 1.0)

    def clip(
        self, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
    ) -> Any:
        x: Any = self
        for ufunc, limit in zip(
            [np.maximum, np.minimum] * 2, (a_min, a_max, min, max), strict=True
        ):
            x = x if limit is None else ufunc(x, limit)
        return x

    @staticmethod
    def sloped(x: Any, like: Any) -> "_Dual":
        return _Dual(_values(x), like.slopes if isinstance(like, _Dual) else {})

    def erf(self) -> "_Dual":
        x = np.asarray(self.values)
        return _chained(erf(self.values), [self], lambda n: np.exp(-x * x) * 2 / np.sqrt(np.pi))


def _is_number(x: object) -> bool:
    return x is None or isinstance(x, _Dual | np.ndarray | np.generic | int | float | type | str)


def _values(x: Any) -> Any:
    return x.values if isinstance(x, _Dual) else x


def _slope(ufunc: np.ufunc, n: int, values: Sequence[Any]) -> Any:
    operands: list[Array] = [np.asarray(x, np.float64) for x in values]
    if ufunc in _PIECEWISE:
        return _PIECEWISE[ufunc](n, *operands)
    operands[n] = operands[n] + 1j * _STEP
    return ufunc(*operands).imag / _STEP


def _chained(result: Any, operands: Sequence[Any], slope_along: Callable[[int], Any]) -> _Dual:
    slopes: dict[int, Any] = {}
    for n, operand in enumerate(operands if np.asarray(result).dtype.kind == "f" else ()):
        if isinstance(operand, _Dual) and operand.slopes:
            outer = slope_along(n)
            for source, inner in operand.slopes.items():
                slopes[source] = slopes.get(source, 0.0) + np.where(inner == 0, 0, outer * inner)
    return _Dual(result, slopes)


@dataclass(frozen=True)
class _Table:
    """Notes each lookup in `lookups`, if it has the `places` of its elements."""

    name: str
    table: Any
    places: Any
    lookups: list[tuple[str, Array]]

    def __getitem__(self, key: Any) -> Any:
        key = tuple(map(_values, key if isinstance(key, tuple) else (key,)))
        return self.found(self.table[key], None if self.places is None else self.places[key])

    def found(self, values: Any, places: Any) -> Any:
        if isinstance(values, Row):
            return Row(map(self.found, values, repeat(None) if places is None else places))
        if not isinstance(values, np.ndarray):
            return _Table(self.name, values, places, self.lookups)
        if places is None:
            return _Dual(values)
        self.lookups.append((self.name, np.asarray(places)))
        return _Dual(values, {len(self.lookups) - 1: 1.0})


def slopes_of(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    tables: Mapping[str, Any],
    wanted: Mapping[str, tuple[int, ...]],
) -> tuple[Any, list[tuple[str, Array, Any]]]:
    """The slope along the score. Then for each lookup into a `wanted` table, of which that gives
    the shape: the table's name, the flat places of the elements, and the slope along them.
    """
    lookups: list[tuple[str, Array]] = []
    watched = {}
    for name, table in tables.items():
        shape = wanted.get(name)
        places = (
            None if shape is None else as_table(np.arange(np.prod(shape, dtype=int)).reshape(shape))
        )
        watched[name] = _Table(name, table, places, lookups).found(table, places)
    with np.errstate(all="ignore"):
        result = function(_Dual(arguments[0], {SCORE: 1.0}), *map(_Dual, arguments[1:]), **watched)
    slopes = result.slopes if isinstance(result, _Dual) else {}
    return slopes.get(SCORE, 0.0), [(*x, slopes.get(n, 0.0)) for n, x in enumerate(lookups)]
