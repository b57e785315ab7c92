"""The descriptors through which Hopper's copy engine reads an array."""

import ctypes
import struct
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from attngen.base.errors import DeviceError
from attngen.program import Record
from attngen.runtime.cuda.context import checked

_BYTES, _ALIGNMENT = 128, 64
_MOST_KEPT = 1024


@cache
def _encoder() -> Any:
    """Through ctypes, since cuda.bindings takes several times as long to convert the arguments."""
    found = driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)
    address, number = ctypes.c_void_p, ctypes.c_int
    kinds = (address, number, number, *[address] * 5, *[number] * 4)
    return ctypes.CFUNCTYPE(number, *kinds)(int(checked(found[:2])))


class TensorMap:
    """One argument of a pass. It lies at `address`."""

    def __init__(self, binding: Record) -> None:
        self._array, rank = binding["array"], len(binding["sizes"])
        self.extents = (*binding["sizes"], *binding["byte_strides"])
        self._encoded: dict[tuple[int, tuple[int, ...]], bytes] = {}
        self._room = (ctypes.c_char * (_BYTES + _ALIGNMENT))()
        start = -ctypes.addressof(self._room) % _ALIGNMENT
        self.address = ctypes.addressof(self._room) + start
        self._content = memoryview(self._room).cast("B")[start : start + _BYTES]
        # The sizes and then the strides; the box and then the steps between its elements.
        self._extents = (ctypes.c_uint64 * (2 * rank - 1))()
        self._pack_extents = partial(struct.Struct(f"{2 * rank - 1}Q").pack_into, self._extents, 0)
        self._box = (ctypes.c_uint32 * (2 * rank))(*binding["box"], *[1] * rank)
        extents, box = ctypes.addressof(self._extents), ctypes.addressof(self._box)
        kind = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * binding['element_bytes']}"
        swizzle = f"CU_TENSOR_MAP_SWIZZLE_{binding['swizzle_bytes']}B"
        self._before = (self.address, int(getattr(driver.CUtensorMapDataType, kind)), rank)
        self._after = (
            *(extents, extents + 8 * rank, box, box + 4 * rank),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(driver.CUtensorMapSwizzle, swizzle)),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def point_at(self, handles: Mapping[str, int], extents: tuple[int, ...]) -> None:
        """`extents` are the values of the formulas of that name."""
        key = (handles[self._array], extents)
        if known := self._encoded.get(key):
            self._content[:] = known
            return
        self._pack_extents(*extents)
        if status := _encoder()(*self._before, key[0], *self._after):
            raise DeviceError(
                f"No tensor map describes {self._array}, whose sizes and byte strides are "
                f"{extents}: {driver.CUresult(status).name}."
            )
        if len(self._encoded) >= _MOST_KEPT:
            self._encoded.clear()
        self._encoded[key] = bytes(self._content)
