"""Arrays and tables to call a user's function on, with the kernels' rules for the edge cases."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngen.expr import evaluate
from attngen.expr.node import COMPARISONS

_COMPARISONS = {evaluate.UFUNCS[op] for op in COMPARISONS}
_GUARDED: dict[np.ufunc, Any] = {
    np.floor_divide: evaluate.floor_divide,
    np.remainder: evaluate.remainder,
}


class _Numbers(np.ndarray[Any, Any]):
    """An array whose // and % give 0 for a zero divisor, for floats as well as integers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # In-place operators must broadcast and change type as they do on symbols.
        kwargs.pop("out", None)
        plain = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in inputs]
        if ufunc in _COMPARISONS and any(np.asarray(x).dtype.kind == "f" for x in plain):
            # Otherwise a table's 0.1 would exceed the constant 0.1, as it does in no kernel.
            plain = [np.asarray(x, np.float32) for x in plain]
        result = _GUARDED.get(ufunc, getattr(ufunc, method))(*plain, **kwargs)
        return tuple(map(as_numbers, result)) if isinstance(result, tuple) else as_numbers(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return as_numbers(result) if function is np.where else result

    def __getitem__(self, key: Any) -> Any:
        return as_numbers(super().__getitem__(key))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return as_numbers(_widened(np.asarray(self).astype(dtype, *args, **kwargs)))


def as_numbers(array: Any) -> Any:
    return np.asarray(array).view(_Numbers)


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(
        {"b": bool, "i": np.int64, "f": np.float64}.get(array.dtype.kind, array.dtype)
    )


def as_table(array: NDArray[Any]) -> Any:
    return _Table(_widened(array))[()]


@dataclass(frozen=True)
class _Table:
    """Indexing as kernels do it: negative indices count from the end, and the rest is clamped."""

    array: NDArray[Any]
    indices: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> Any:
        indices = self.indices + (key if isinstance(key, tuple) else (key,))
        if len(indices) < self.array.ndim:
            return _Table(self.array, indices)
        pairs = zip(map(np.asarray, indices), self.array.shape, strict=True)
        clamped = (np.clip(np.where(i < 0, i + size, i), 0, size - 1) for i, size in pairs)
        return as_numbers(self.array[tuple(clamped)])
