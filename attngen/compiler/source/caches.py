"""A cache that is not plain rows of the queries' type, as templates see it."""

from dataclasses import dataclass

from attngen.spec import Spec, cache_type, converts_cache
from attngen.spec.caches import CacheType


@dataclass(frozen=True)
class CacheCode:
    kind: CacheType
    scale_axes: tuple[int, int, int]
    """Those of a scale's array that count the batch or page, the head and the row."""


def cache_code(spec: Spec) -> CacheCode | None:
    axes = (0, 1, 2) if spec.layout == "bhsd" else (0, 2, 1)
    return CacheCode(cache_type(spec), axes) if converts_cache(spec) else None
