"""How CUDA kernels that move one element at a time need their arrays aligned."""

from attngen.base import dtypes
from attngen.spec import Spec, cache_type


def element_alignments(spec: Spec) -> dict[str, int]:
    """A block of a cache starts with a float16."""
    size, kind = dtypes.itemsize(spec.dtype), cache_type(spec)
    return dict(q=size, out=size) | dict.fromkeys("kv", 2 if kind.block_bytes else kind.itemsize)
