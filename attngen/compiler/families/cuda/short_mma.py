"""CUDA mma.sync for many short sequences, whose time should go to their bytes."""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar

from attngen.compiler.families.base import WITH_DROPOUT, Family, Plan, Tiling, require, require_fit
from attngen.compiler.families.cuda.tensor_cores import (
    TensorCorePlan,
    bias_bytes,
    is_custom,
    require_spec,
    tile_bytes,
)
from attngen.compiler.lowering import lower
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec, value_dim

# The most queries of a short sequence.
SHORT = 64
# Each size is another kernel to compile, so those between are only for calls that fill the device.
_USUAL_TILES, _FILLING_HEADS = (16, SHORT), 2
# With wider heads, taller tiles leave room for too few blocks.
_SMALL_HEAD, _TALL_TILES = 64, (80, 96)
# Other families pad these lengths by a third or more, and three tiles of 48 by a tenth at most.
_AWKWARD_LENGTHS = range(129, 145)
# Of a multiprocessor. Each block also takes a little shared memory for the system.
_REGISTERS, _MOST_BLOCKS, _RESERVED_BYTES = 65536, 16, 1024
# What a thread needs beside its fragments: the addresses of three copies, and softmax state.
_OVERHEAD_REGISTERS, _CUSTOM_REGISTERS = 72, 8


class CudaShortMma(Family):
    name = "short_mma"
    # A short mean of packed sequences may hide a long one.
    accepts = WITH_DROPOUT - {"cu_seqlens_q", "cu_seqlens_kv", "page_table"}
    knobs: ClassVar = dict(tile_q=(16, 32, 48, 64, 80, 96), tile_kv=(16, 32, 48, 64, 80, 96))
    target = "cuda"
    template = "cuda/short_mma.cu.jinja"
    summary = "mma.sync tensor cores, in blocks that load one short sequence behind another"
    needs = ("mma",)
    most_tuned_queries = 256
    k_rotations = ("inline", "prepass")

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        for tile in (64, 32, 16):
            tile_q = wanted.tile_q or (wanted.threads or 2 * tile) // 2 or 1
            yield Schedule(tile_q=tile_q, tile_kv=tile, threads=min(2 * tile_q, 4096))

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        """Less than any other family's for the shapes that the tile suits."""
        tile, is_small = plan.tile_q, _has_small_heads(spec)
        most_keys = max(2 * tile, SHORT) if tile <= SHORT else tile
        awkward = _AWKWARD_LENGTHS if is_small and 3 * tile == _AWKWARD_LENGTHS[-1] else ()

        def estimate(shape: Shape) -> float:
            _, _, q_len, kv_len = shape
            fits = (q_len <= tile and kv_len <= most_keys) or (q_len == kv_len in awkward)
            return tile if fits else math.inf

        return estimate

    def fewest_heads(self, spec: Spec, plan: Plan, multiprocessors: int) -> int:
        return 0 if plan.tile_q in _USUAL_TILES else _FILLING_HEADS * multiprocessors

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require_spec(spec)
        tile_q, tile_kv, threads = tiling.tile_q, tiling.tile_kv, tiling.threads
        require(tile_q % 16 == 0 and tile_kv % 16 == 0, "tile sizes must be multiples of 16")
        require(threads == 2 * tile_q, "each warp must have 16 query rows")
        registers = (value_dim(spec) + tile_kv) // 2 + _OVERHEAD_REGISTERS
        require(
            registers <= min(256, _REGISTERS // threads),
            f"these tiles need {registers} registers a thread",
        )
        registers += _CUSTOM_REGISTERS * (is_custom(spec) + bool(spec.rope or spec.dropout))
        stage_bytes = tile_bytes(tile_kv, spec.head_dim) + tile_bytes(tile_kv, value_dim(spec))
        shared_bytes = tile_bytes(tile_q, spec.head_dim) + 2 * stage_bytes
        staged_bias = bias_bytes(spec, tiling, arch.shared_bytes - shared_bytes)
        shared_bytes += staged_bias
        require_fit(arch, threads, shared_bytes)
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            features=self.needs,
            searches_by_warp=True,
            bias_bytes=staged_bias,
            residents=resident_blocks(arch, threads, registers, shared_bytes),
        )


def resident_blocks(arch: Arch, threads: int, registers: int, shared_bytes: int) -> int:
    by_memory = (arch.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
    # Each of four schedulers has a quarter of the registers, and holds whole warps.
    by_registers = 128 * (_REGISTERS // (128 * registers)) // threads
    return max(min(by_memory, by_registers, _MOST_BLOCKS), 1)


def short_schedules(spec: Spec) -> Iterator[Schedule]:
    if lower(spec).features <= CudaShortMma.accepts:
        for tile in (16, 32, 48, SHORT, *_TALL_TILES * _has_small_heads(spec)):
            yield Schedule(family=CudaShortMma.name, tile_q=tile, tile_kv=tile)


def _has_small_heads(spec: Spec) -> bool:
    return max(spec.head_dim, value_dim(spec)) <= _SMALL_HEAD
