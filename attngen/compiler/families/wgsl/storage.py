"""How WGSL kernels store elements."""

from attngen.base import dtypes
from attngen.program.arch import Arch
from attngen.spec import Spec, cache_type, value_dim


def storage_of(dtype: str, arch: Arch) -> str:
    """One of "f32" and "f16", or for halves of words, "f16_bits" and "bf16_bits"."""
    if dtype == "float16" and "shader-f16" in arch.features:
        return "f16"
    return {"float32": "f32", "float16": "f16_bits", "bfloat16": "bf16_bits"}[dtype]


def row_alignment(dtype: str, dim: int) -> int:
    """Rows move four elements at a time where their length allows."""
    return dtypes.itemsize(dtype) * (1 if dim % 4 else 4)


def alignments(spec: Spec) -> dict[str, int]:
    q, out = (row_alignment(spec.dtype, dim) for dim in (spec.head_dim, value_dim(spec)))
    k, v = (cache_alignment(spec, dim) for dim in (spec.head_dim, value_dim(spec)))
    return dict(q=q, k=k, v=v, out=out)


def cache_alignment(spec: Spec, dim: int) -> int:
    """A block starts with a float16, and two blocks are whole words."""
    kind = cache_type(spec)
    if kind.block_bytes:
        return 2 if dim // kind.block % 2 else 4
    return row_alignment(kind.name, dim)
