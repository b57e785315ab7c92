"""What every kernel family provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from attngen.base import dtypes
from attngen.base.errors import UnsupportedError
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec, value_dim

# What a family gets by building on the shared variant code in templates/*/lib.
SHARED_FEATURES = frozenset(
    {"causal", "window", "q_lens", "kv_lens", "q_offset", "lse", "cu_seqlens_q", "cu_seqlens_kv"}
    | {"softcap", "sinks", "mask", "bias", "mask_mod", "score_mod"}
    | {"rope", "q_positions", "kv_positions", "rope_tables", "page_table"}
    | {"key_blocks", "block_size"}
)
# Heads run together in groups whose K and V take about this much of the L2 cache.
_CACHE_BYTES = 16 * 2**20
WITH_DROPOUT = SHARED_FEATURES | {"dropout"}
CACHE_FEATURES = frozenset({"kv_dtype", "k_scale", "v_scale", "v_in_k"})

# In shared memory a tile of 16-bit elements is panels of so many columns, each with swizzled rows.
PANEL_COLUMNS = 64


@dataclass(frozen=True, kw_only=True)
class Split:
    """How a decode kernel divides heads and keys. See templates/*/lib/decode_split."""

    block_heads: int
    units: int
    unit_rows: int
    step_keys: int
    most_parts: int
    split_keys: int
    """A long sequence may get one more block for every so many keys."""
    filling_blocks: Formula
    """How many blocks keep the device busy."""
    runs_alone: bool = False
    """Whether a block leaves no room for another on its multiprocessor."""


@dataclass(frozen=True, kw_only=True)
class Ragged:
    """How a first pass shares out sequences by their lengths. See templates/cuda/lib/ragged."""

    cached_keys: int
    residents: int = 1
    """The blocks to a multiprocessor."""
    least_split_keys: int = 512
    most_splits: int = 32
    threads: int = 512

    def for_invariance(self, *, is_padded: bool) -> "Ragged":
        """Splits cannot suit the batch, so they are few. Padded rows would each need scratch."""
        return replace(self, least_split_keys=2048, most_splits=1 if is_padded else 8)


@dataclass(frozen=True, kw_only=True)
class Mix:
    """Which tiles of a mixed batch are streamed, and split. See templates/wgsl/lib/schedule."""

    few_queries: int
    long_tiles: int = 64
    """A tile is long if so many workgroups like its own would be all the work of the tiles."""
    many_keys: int = 512
    least_split_keys: int = 256


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A schedule's choices. Numbers that a family does not have are 0."""

    tile_q: int
    tile_kv: int
    threads: int = 0
    lanes: int = 0
    stages: int = 0
    k_rotation: str | None = None
    """None if keys are not rotated."""


@dataclass(frozen=True, kw_only=True)
class Plan(Tiling):
    """A family's decisions for one spec. Its template sees this, and never the spec."""

    decodes: bool = False
    batch_invariant: bool = False
    shared_bytes: int
    alignments: dict[str, int]
    """For q, k, v and out: the bytes that the start and every stride must be a multiple of."""
    features: tuple[str, ...] = ()
    """Those of the arch's features that the kernel uses."""
    subgroup_size: int = 0
    matrix_size: int = 0
    matrix_type: str = "f16"
    fast_tanh: bool = False
    persistent: bool = False
    """Whether one block a multiprocessor draws tiles from a counter."""
    residents: int = 0
    """The blocks to a multiprocessor, where each goes through many sequences."""
    run_tiles: int = 1
    """The tiles of rows that such a block takes in each."""
    searches_by_warp: bool = False
    """Whether a warp's lanes may search a mask together for the next tile."""
    bias_bytes: int = 0
    """The shared memory through which a 16-bit bias passes, if it does."""
    tensor_map_rows: dict[str, int] = field(default_factory=dict)
    """For each array that is read through a tensor map, the rows of one copy."""
    panel_columns: int = PANEL_COLUMNS
    """And its columns."""
    split: Split | None = None
    """For decode kernels."""
    ragged: Ragged | None = None
    stream: "Plan | None" = None
    """The decode kernel's plan, for the tiles that `mix` hands to its code."""
    mix: Mix | None = None
    column_parts: int = 1
    """How many warps share the columns of a strip's output."""
    template: str | None = None
    """In the place of the family's own."""
    details: Any = None
    """Whatever else the family's template needs."""

    @property
    def most_lanes(self) -> int:
        return max(self.lanes, self.stream.lanes if self.stream else 0)

    @property
    def strip_dim(self) -> str:
        """The name in the source for the columns that a warp holds."""
        return "PART_DIM" if self.column_parts > 1 else "V_HEAD_DIM"


class Family(ABC):
    name: str
    target: str
    template: str
    summary: str
    """One line on how it works, for the head of the emitted source."""
    accepts: frozenset[str] = SHARED_FEATURES
    needs: tuple[str, ...] = ()
    """Features that the arch must offer."""
    outdone_by: str | None = None
    """A feature that makes this family not worth tuning."""
    most_tuned_queries: float = math.inf
    """Nor is it for longer sequences than this."""
    knobs: ClassVar[dict[str, tuple[int, ...]]]
    """The values that the tuner tries for each field of a schedule."""
    decodes: bool = False
    k_rotations: tuple[str, ...] = ("prepass", "inline")
    """Where it can rotate keys, fastest first."""

    @abstractmethod
    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        """Schedules worth trying, best guess first. The fields of `wanted` will override them."""

    @abstractmethod
    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        """Derive everything from `tiling`, or raise UnsupportedError with the reason."""

    def for_mixed_batches(self, spec: Spec, arch: Arch, plan: Plan) -> Plan:
        """`plan`, with what it may add when a sequence's bits may depend on its batch."""
        return plan

    def alternatives(self, spec: Spec) -> Iterator[Schedule]:
        """Schedules that beat the default at some shapes. Any that cannot run is passed over."""
        return iter(())

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        """An estimate of the time, good only for choosing among the default and those."""
        return lambda shape: 0

    def fewest_heads(self, spec: Spec, plan: Plan, multiprocessors: int) -> int:
        """Over all sequences, for one of those to be worth compiling."""
        return 0

    def for_short_streams(self, spec: Spec) -> Schedule | None:
        """A decode family's blocks of which several share a multiprocessor, if not its default."""
        return None


def gathers(spec: Spec, plan: Plan) -> bool:
    return bool(spec.block_size and plan.split)


def lengths_differ(spec: Spec) -> bool:
    """Whether each sequence has lengths or an offset of its own."""
    return not {"q_lens", "kv_lens", "q_offset"}.isdisjoint(spec.takes)


def cached_keys(spec: Spec) -> int:
    return _CACHE_BYTES // ((spec.head_dim + value_dim(spec)) * dtypes.itemsize(spec.dtype))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def require_fit(arch: Arch, threads: int, shared_bytes: int) -> None:
    memory = "workgroup memory" if arch.target == "wgsl" else "shared memory"
    require(
        threads <= arch.max_threads,
        f"needs {threads} threads, and {arch.name} allows {arch.max_threads}",
    )
    require(
        shared_bytes <= arch.shared_bytes,
        f"needs {shared_bytes} bytes of {memory}, and {arch.name} has {arch.shared_bytes}",
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
