"""CUDA sm_90: wgmma for many sequences whose keys fit in one wide tile."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

from attngen.compiler.families.base import (
    PANEL_COLUMNS,
    Family,
    Plan,
    Tiling,
    lengths_differ,
    require,
    require_fit,
)
from attngen.compiler.families.cuda.short_mma import (
    SHORT,
    CudaShortMma,
    resident_blocks,
    short_schedules,
)
from attngen.compiler.families.cuda.tensor_cores import (
    TensorCorePlan,
    bias_bytes,
    is_custom,
    may_load_unseen_values,
    require_spec,
    tile_bytes,
)
from attngen.compiler.lowering import lower
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec, value_dim

_TILE_Q, _THREADS = 64, 128
_BARRIER_BYTES = 32
# Small heads would fill half of each usual panel with zeros, which take time to write.
_NARROW_PANEL = 32
# What a thread needs beside its fragments: two tiles' places, and softmax state.
_OVERHEAD_REGISTERS, _CUSTOM_REGISTERS = 32, 8
# What it takes to search a mask and to redo rows, however small the fragments.
_SEARCH_REGISTERS = 104
# Each is another kernel to compile. A tile takes the lengths down to the one before it.
_TILES = (48, 64, 96, 128, 144, 176, 208)
# For heads of up to 32 and up to 64. At other lengths, other families are as fast.
_OFFERED = {
    "mask": (_TILES[1:], _TILES[1:]),
    "bias": ((64, 128, 144, 176, 208), (144, 176, 208)),
    None: ((128, 144, 176, 208), (208,)),
}
_MEASURED_FEATURES = {"mask", "bias", "lse", "q_lens", "kv_lens", "q_offset"}
_QUERIES = range(_TILES[0], 257)
# The heads to a multiprocessor at which it overtakes them. A mask or a bias slows them more.
_PLAIN_HEADS, _CUSTOM_HEADS = 8, 2


class CudaShortWgmma(Family):
    name = "short_wgmma"
    accepts = CudaShortMma.accepts
    knobs: ClassVar = dict(tile_kv=(64, 80, 96, 112, 128, 144, 160, 176, 208))
    target = "cuda"
    template = "cuda/short_wgmma.cu.jinja"
    summary = "wgmma, fed by TMA, in small blocks that take one short sequence after another"
    needs = ("wgmma",)
    most_tuned_queries = 256
    k_rotations = ("prepass",)

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        for tile_kv in (128, 64, 32):
            yield Schedule(tile_q=_TILE_Q, tile_kv=tile_kv, threads=_THREADS)

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        """Less than any other family's for the shapes that the tile suits."""
        keys = range(max(x for x in (0, *_TILES) if x < plan.tile_kv) + 1, plan.tile_kv + 1)
        return lambda shape: 0 if shape.kv_len in keys and shape.q_len in _QUERIES else math.inf

    def fewest_heads(self, spec: Spec, plan: Plan, multiprocessors: int) -> int:
        return (_CUSTOM_HEADS if is_custom(spec) else _PLAIN_HEADS) * multiprocessors

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require_spec(spec)
        tile_kv = tiling.tile_kv
        require(
            (tiling.tile_q, tiling.threads) == (_TILE_Q, _THREADS),
            "a block is 64 rows, on 128 threads",
        )
        require(tile_kv % 16 == 0 and tile_kv <= 256, "tile_kv must be a multiple of 16, up to 256")
        registers = (value_dim(spec) + tile_kv) // 2 + _OVERHEAD_REGISTERS
        require(registers < 256, f"these tiles need {registers} registers a thread")
        registers += _CUSTOM_REGISTERS * (
            bool(spec.mask_mod or lower(spec).score) + bool(spec.rope or spec.dropout)
        )
        registers = max(registers, _SEARCH_REGISTERS * lower(spec).bounds.opaque)
        # RoPE's code knows only the usual panels.
        is_narrow = max(spec.head_dim, value_dim(spec)) <= _NARROW_PANEL and not spec.rope
        panel = _NARROW_PANEL if is_narrow else PANEL_COLUMNS
        buffers = dict(
            q_bytes=tile_bytes(_TILE_Q, spec.head_dim, panel),
            k_bytes=tile_bytes(tile_kv, spec.head_dim, panel),
            v_bytes=tile_bytes(tile_kv, value_dim(spec), panel),
        )
        shared_bytes = sum(buffers.values()) + _BARRIER_BYTES
        staged_bias = bias_bytes(spec, tiling, arch.shared_bytes - shared_bytes)
        shared_bytes += staged_bias
        require_fit(arch, _THREADS, shared_bytes)
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            features=self.needs,
            searches_by_warp=True,
            bias_bytes=staged_bias,
            residents=resident_blocks(arch, _THREADS, registers, shared_bytes),
            run_tiles=1 if staged_bias else 4,
            tensor_map_rows={"q": _TILE_Q, "k": tile_kv, "v": tile_kv},
            panel_columns=panel,
            details=dict(
                buffers,
                clears_v_tail=may_load_unseen_values(spec),
                masks_by_key=_masks_by_key(spec),
                sequences_differ="b" in lower(spec).mask.reads or lengths_differ(spec),
                masks_by_pair=lower(spec).bounds.opaque and "q_idx" in lower(spec).mask.reads,
            ),
        )


def hopper_short_schedules(spec: Spec) -> Iterator[Schedule]:
    """This family's tiles, and those of short_mma for what they leave."""
    size = max(spec.head_dim, value_dim(spec))
    tiles: tuple[int, ...] = ()
    reads_bias_by_pair = "bias" in spec.takes and not spec.bias_dtype
    if size <= 64 and lower(spec).features <= _MEASURED_FEATURES and not reads_bias_by_pair:
        kind = next((name for name in ("mask", "bias") if name in spec.takes), None)
        tiles = _OFFERED[kind][size > 32]
    covers_tall = 96 in tiles
    yield from (x for x in short_schedules(spec) if (x.tile_kv or 0) <= SHORT or not covers_tall)
    yield from (Schedule(family=CudaShortWgmma.name, tile_kv=x) for x in tiles)


def _masks_by_key(spec: Spec) -> bool:
    """Whether all rows see the same keys, if any `mask` array has one row."""
    takes = tuple(name for name in spec.takes if name != "mask")
    return "q_idx" not in lower(replace(spec, takes=takes)).mask.reads
