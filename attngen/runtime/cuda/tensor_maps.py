"""The descriptors through which Hopper's copy engine reads an array."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from attngen.base.errors import DeviceError
from attngen.program import Record
from attngen.runtime.cuda.context import checked

_BYTES, _ALIGNMENT = 128, 64


@cache
def _encoder() -> Any:
    """cuda.bindings takes several times as long, as does ctypes if it has types to convert to."""
    found = driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)
    encode = ctypes.PYFUNCTYPE(ctypes.c_int)(int(checked(found[:2])))
    encode.argtypes = None  # type: ignore[assignment]
    return encode


class TensorMaps:
    """Those of a program. Each is an argument of a pass, and lies at its entry of `addresses`."""

    def __init__(self, bindings: Sequence[Record]) -> None:
        self._arrays = [binding["array"] for binding in bindings]
        self.extents = tuple(x for b in bindings for x in (*b["sizes"], *b["byte_strides"]))
        self._key: tuple[int, ...] = ()
        room = (ctypes.c_char * (_BYTES * len(bindings) + _ALIGNMENT))()
        start = -ctypes.addressof(room) % _ALIGNMENT
        self.addresses = [ctypes.addressof(room) + start + _BYTES * n for n in range(len(bindings))]
        # All that differs between calls: the arrays' addresses, and then their extents.
        words = (ctypes.c_uint64 * (len(bindings) + len(self.extents)))()
        self._pack = partial(struct.Struct(f"{len(words)}Q").pack_into, words, 0)
        self._calls, sizes = [], 8 * len(bindings)
        for n, binding in enumerate(bindings):
            rank = len(binding["sizes"])
            kind = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * binding['element_bytes']}"
            swizzle = f"CU_TENSOR_MAP_SWIZZLE_{binding['swizzle_bytes']}B"
            box = (ctypes.c_uint32 * (2 * rank))(*binding["box"], *[1] * rank)
            arguments = (
                ctypes.byref(room, start + _BYTES * n),
                *(int(getattr(driver.CUtensorMapDataType, kind)), rank),
                ctypes.c_void_p.from_buffer(words, 8 * n),
                *(ctypes.byref(words, sizes), ctypes.byref(words, sizes + 8 * rank)),
                *(ctypes.byref(box), ctypes.byref(box, 4 * rank)),
                int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
                int(getattr(driver.CUtensorMapSwizzle, swizzle)),
                int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
                int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            )
            self._calls.append(partial(_encoder(), *arguments))
            sizes += 8 * (2 * rank - 1)

    def point_at(self, key: tuple[int, ...]) -> None:
        """`key` has the address of each array, and then the values of `extents`."""
        if key == self._key:
            return
        self._key = ()
        self._pack(*key)
        for encode in self._calls:
            if status := encode():
                raise DeviceError(
                    f"No tensor maps describe {', '.join(self._arrays)}, whose sizes and byte "
                    f"strides are {key[len(self._arrays) :]}: {driver.CUresult(status).name}."
                )
        self._key = key
