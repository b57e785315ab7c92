"""Arrays and tables to call a user's function on, with the kernels' rules for the edge cases."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngen.expr import evaluate
from attngen.expr.node import COMPARISONS
from attngen.expr.rows import Row, columns_of

_COMPARISONS = {evaluate.UFUNCS[op] for op in COMPARISONS}
_GUARDED: dict[np.ufunc, Any] = {
    np.floor_divide: evaluate.floor_divide,
    np.remainder: evaluate.remainder,
}


class _Numbers(np.ndarray[Any, Any]):
    """An array whose // and % give 0 for a zero divisor, for floats as well as integers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Row) for x in inputs):
            return NotImplemented
        # In-place operators must broadcast and change type as they do on symbols.
        kwargs.pop("out", None)
        plain = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in inputs]
        kind = _Doubles if any(isinstance(x, _Doubles) for x in inputs) else _Numbers
        if (
            kind is _Numbers
            and ufunc in _COMPARISONS
            and any(np.asarray(x).dtype.kind == "f" for x in plain)
        ):
            # Otherwise a table's 0.1 would exceed the constant 0.1, as it does in no kernel.
            plain = [np.asarray(x, np.float32) for x in plain]
        result = _GUARDED.get(ufunc, getattr(ufunc, method))(*plain, **kwargs)
        if isinstance(result, tuple):
            return tuple(as_numbers(x, kind) for x in result)
        return as_numbers(result, kind)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if Row in types:
            return NotImplemented
        result = super().__array_function__(function, types, args, kwargs)
        kind = _Doubles if _Doubles in types else _Numbers
        return as_numbers(result, kind) if function is np.where else result

    def __getitem__(self, key: Any) -> Any:
        return as_numbers(super().__getitem__(key), type(self))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return as_numbers(_widened(np.asarray(self).astype(dtype, *args, **kwargs)), type(self))


class _Doubles(_Numbers):
    """What comes of a table that float32 cannot hold. It is compared as it stands."""


def as_numbers(array: Any, kind: type[_Numbers] = _Numbers) -> Any:
    return np.asarray(array).view(kind)


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype({"b": bool, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64))


def as_table(array: NDArray[Any], rank: int = 0) -> Any:
    wide = _widened(np.array(array, copy=None, ndmin=rank))
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(wide.astype(np.float32), wide, equal_nan=True)
    return _Table(wide, _Numbers if is_exact else _Doubles)[()]


@dataclass(frozen=True)
class _Table:
    """Indexing as kernels do it: negative indices count from the end, and the rest is clamped."""

    array: NDArray[Any]
    kind: type[_Numbers]
    indices: tuple[Any, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[len(self.indices) :]

    def __getitem__(self, key: Any) -> Any:
        indices = self.indices + (key if isinstance(key, tuple) else (key,))
        if len(indices) < self.array.ndim:
            return _Table(self.array, self.kind, indices)
        if indices and isinstance(indices[-1], slice):
            table = _Table(self.array, self.kind, indices[:-1])
            return Row(table[column] for column in columns_of(indices[-1]))
        pairs = zip(map(np.asarray, indices), self.array.shape, strict=True)
        clamped = (np.clip(np.where(i < 0, i + size, i), 0, size - 1) for i, size in pairs)
        return as_numbers(self.array[tuple(clamped)], self.kind)
