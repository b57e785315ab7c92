"""How WGSL kernels store elements."""

from attngen.base import dtypes
from attngen.program.arch import Arch
from attngen.spec import Spec, value_dim


def storage_of(dtype: str, arch: Arch) -> str:
    """One of "f32" and "f16", or for halves of words, "f16_bits" and "bf16_bits"."""
    if dtype == "float16" and "shader-f16" in arch.features:
        return "f16"
    return {"float32": "f32", "float16": "f16_bits", "bfloat16": "bf16_bits"}[dtype]


def row_alignment(dtype: str, dim: int) -> int:
    """Rows move four elements at a time where their length allows."""
    return dtypes.itemsize(dtype) * (1 if dim % 4 else 4)


def alignments(spec: Spec) -> dict[str, int]:
    dims = dict(q=spec.head_dim, k=spec.head_dim, v=value_dim(spec), out=value_dim(spec))
    return {name: row_alignment(spec.dtype, dim) for name, dim in dims.items()}
