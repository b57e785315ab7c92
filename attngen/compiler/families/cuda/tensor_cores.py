"""What the tensor-core families share: the specs they take and their tile layout."""

from dataclasses import dataclass, field

from attngen.compiler.families.base import PANEL_COLUMNS, Plan, Tiling, ceil_div, require
from attngen.compiler.lowering import lower
from attngen.spec import Spec, is_packed, value_dim

# The output columns that one warp's registers hold.
WIDEST = 256


@dataclass(frozen=True, kw_only=True)
class TensorCorePlan(Plan):
    # Rows move in 16-byte pieces.
    alignments: dict[str, int] = field(default_factory=lambda: dict(q=16, k=16, v=16, out=16))
    fast_tanh: bool = True


def require_spec(spec: Spec) -> None:
    require(spec.dtype != "float32", "takes only float16 and bfloat16")
    require(
        all(dim % 8 == 0 and dim <= WIDEST for dim in (spec.head_dim, value_dim(spec))),
        f"takes only head sizes that are multiples of 8, up to {WIDEST}",
    )


def is_custom(spec: Spec) -> bool:
    """Whether the variant needs registers of its own."""
    return lower(spec).score is not None or lower(spec).bounds.opaque


def may_load_unseen_values(spec: Spec) -> bool:
    """Memory past the keys in reach may hold NaN, which TMA would copy in."""
    return "kv_lens" in spec.takes or is_packed(spec) or lower(spec).reach is not None


def bias_bytes(spec: Spec, tiling: Tiling, room: int) -> int:
    """See templates/cuda/lib/staged_bias. With too little `room`, it is read pair by pair."""
    needed = 2 * tiling.tile_q * (tiling.tile_kv + 8)
    return needed if spec.bias_dtype and needed <= room else 0


def tile_bytes(rows: int, dim: int, panel_columns: int = PANEL_COLUMNS) -> int:
    return ceil_div(dim, panel_columns) * rows * 2 * panel_columns
