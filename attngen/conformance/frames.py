"""Device arrays that lie inside larger ones, so that a stray read or write shows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array, DeviceArray, view_of
from attngen.conformance.subject import Subject

_GUARDS = {"float32": np.nan, "int32": 2**31 - 1, "bool": True}


class Framed:
    """`values` on the subject's device, amid NaN or, for other types, their largest value.

    Args:
        margins: For each axis, how many guards follow the values. On CUDA as many precede them;
            a WebGPU array starts where its buffer does.
        order: The axes as they lie in memory, outermost first.
    """

    def __init__(
        self, subject: Subject, values: Array, margins: Sequence[int], order: Sequence[int] = ()
    ) -> None:
        before = [margin * (subject.target == "cuda") for margin in margins]
        sizes = list(zip(before, values.shape, margins, strict=True))
        self._inside = tuple(slice(first, first + size) for first, size, _ in sizes)
        order = order or range(values.ndim)
        self._axes = tuple(int(axis) for axis in np.argsort(order))

        guard = _GUARDS[str(dtypes.table_dtype(values.dtype.name))]
        if values.dtype in (np.int8, np.uint8):
            guard = 127
        self._written = np.full([sum(sizes[axis]) for axis in order], guard, values.dtype)
        inner = self._inner(self._written)
        inner[...] = values
        self._frame = subject.to_device(self._written)
        whole = view_of("frame", self._frame)
        self.array: Any
        if subject.target == "cuda":
            self.array = self._inner(whole.data)
            if whole.dtype == dtypes.FLOAT8:
                view = replace(view_of("frame", self.array), dtype=whole.dtype)
                self.array = DeviceArray(view, whole.owner)
        else:
            strides = tuple(whole.strides[axis] for axis in self._axes)
            view = replace(whole, shape=inner.shape, strides=strides, known=None)
            self.array = DeviceArray(view, whole.device)

    def read(self) -> Array:
        """The values as they are now. Raises if a guard has changed."""
        now = self._frame.numpy().copy()
        values: Array = self._inner(now).copy()
        self._inner(now)[...] = self._inner(self._written)
        if now.tobytes() != self._written.tobytes():
            raise AssertionError("the kernel wrote outside its output")
        return values

    def _inner(self, frame: Any) -> Any:
        return frame.transpose(self._axes)[self._inside]
