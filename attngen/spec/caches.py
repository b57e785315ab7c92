"""The types in which keys and values may be stored. Each has a file in templates/*/caches."""

from dataclasses import dataclass

from attngen.base import dtypes
from attngen.base.errors import InputError


@dataclass(frozen=True)
class CacheType:
    name: str
    block: int = 1
    """The elements that share a scale, which is stored before them."""
    block_bytes: int = 0
    full_scale: float | None = None
    """What `compute_scales` maps a row's largest magnitude to. None if the type needs no scale."""

    @property
    def array_dtype(self) -> str:
        return "uint8" if self.block_bytes else self.name

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.array_dtype)

    def width(self, dim: int) -> int:
        """The last axis of an array whose rows hold `dim` elements."""
        return dim // self.block * (self.block_bytes or 1)

    def require_whole_blocks(self, name: str, dim: int) -> None:
        if dim % self.block:
            raise InputError(
                f"{self.name} stores blocks of {self.block} elements, so {name} must be a multiple "
                f"of {self.block}; found {dim}."
            )


_TYPES = (
    *map(CacheType, dtypes.KERNEL_DTYPES),
    CacheType(dtypes.FLOAT8, full_scale=448),
    CacheType("int8", full_scale=127),
    CacheType("q8_0", block=32, block_bytes=34),
    CacheType("q4_0", block=32, block_bytes=18),
)
CACHE_TYPES = {kind.name: kind for kind in _TYPES}


def require_computable_scales(name: str) -> None:
    if CACHE_TYPES[name].full_scale is None:
        scaled = " or ".join(kind.name for kind in _TYPES if kind.full_scale)
        raise InputError(f"compute_scales is for a cache of {scaled}; this one is {name}.")
