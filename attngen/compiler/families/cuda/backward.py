"""Gradients on tensor cores: by mma.sync for sm_80 and later, and by wgmma for sm_90.

A schedule speaks of the pass in which a block owns `tile_kv` keys, and visits `tile_q` rows at a
time. The pass in which it owns rows swaps the two.
"""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from attngen.compiler.families.base import (
    WITH_DROPOUT,
    Family,
    Plan,
    Tiling,
    ceil_div,
    require,
    require_fit,
)
from attngen.compiler.families.cuda.tensor_cores import TensorCorePlan, require_spec, tile_bytes
from attngen.compiler.lowering import lower
from attngen.expr.hoist import level
from attngen.expr.node import walk
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, chosen_fields
from attngen.spec import Spec, value_dim

# Of a thread's 255 registers: for the gradients of its keys, and for those with its pairs.
_GRADIENT_REGISTERS, _FRAGMENT_REGISTERS = 144, 192
_PAIR_OPERATIONS = 20
_STATISTICS_BYTES, _STAGED_STATISTICS_BYTES = 16, 12
# For the barriers of the wgmma passes, and for what their producer tells the consumers.
_BOOKKEEPING_BYTES = 512
PRODUCER_THREADS = 128
# What the driver keeps of a multiprocessor's shared memory for each block.
_RESERVED_BYTES = 1024
# Keys, rows and threads, best first. The more keys, the fewer additions to the gradient of q.
_TILINGS = ((128, 64, 256), (64, 64, 256), (64, 64, 128), (64, 32, 256), (32, 32, 128))
# The panels of 64 columns in a head and in a value.
_WGMMA_PANELS = ((1, 1), (2, 1), (2, 2), (4, 4))


class Patch(NamedTuple):
    """A warp's share of a product: `strips` by `blocks` blocks of 16 x 16."""

    strips: int
    blocks: int
    warps_down: int
    across: int
    """How many blocks apart its own lie in a row."""

    @property
    def registers(self) -> int:
        return 8 * self.strips * self.blocks


class CudaMmaBackward(Family):
    name = "backward_mma"
    target = "cuda"
    template = "cuda/backward_mma.cu.jinja"
    summary = "Scores are computed anew, on mma.sync tensor cores"
    needs = ("mma",)
    accepts = WITH_DROPOUT - {"page_table"}
    k_rotations = ("prepass",)
    knobs: ClassVar = dict(
        tile_q=(32, 64), tile_kv=(32, 64, 128), threads=(128, 256), stages=(1, 2)
    )

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        # Two small blocks hide each other's barriers, and their warps have larger patches.
        for stages in (2, 1):
            size = _layout(spec, Tiling(tile_q=64, tile_kv=128, stages=stages))["end"]
            if 2 * size + _RESERVED_BYTES <= arch.shared_bytes:
                yield Schedule(tile_q=64, tile_kv=128, threads=128, stages=stages)
        for keys, rows, threads in _TILINGS:
            for stages in (2, 1):
                yield Schedule(tile_q=rows, tile_kv=keys, threads=threads, stages=stages)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require_spec(spec)
        for name, values in self.knobs.items():
            require(getattr(tiling, name) in values, f"{name} must be one of {values}")
        step, tile, warps = tiling.tile_q, tiling.tile_kv, tiling.threads // 32
        require(step <= tile, "tile_q must not exceed tile_kv")
        offsets = _layout(spec, tiling)
        require_fit(arch, tiling.threads, offsets["end"])
        keys, values = (_patch(tile, dim, warps) for dim in (spec.head_dim, value_dim(spec)))
        held = keys.registers + values.registers
        require(held <= _GRADIENT_REGISTERS, f"needs {held} registers a thread for its sums alone")
        is_roomy = held + 64 <= _FRAGMENT_REGISTERS and not _is_heavy(spec)
        patches = dict(
            KeyPatch=keys,
            ValuePatch=values,
            QueryPatch=_patch(step, spec.head_dim, warps),
            PairPatch=_pair_patch(tile, step, warps, 32 if is_roomy else 16),
            OwnedQueryPatch=_patch(tile, spec.head_dim, warps),
            SwappedPairPatch=_pair_patch(step, tile, warps, 32),
        )
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=offsets["end"],
            features=self.needs,
            # A slope of 1 - tanh² would magnify the fast form's error.
            fast_tanh=False,
            details=dict(offsets=offsets, patches=patches, held=held),
        )


class CudaWgmmaBackward(CudaMmaBackward):
    """The same passes with other loops. A producer runs beside the schedule's two warpgroups."""

    name = "backward_wgmma"
    summary = "Scores are computed anew, on wgmma tensor cores"
    needs = ("wgmma",)
    knobs: ClassVar = dict(tile_q=(64, 128), tile_kv=(64, 128), threads=(256,), stages=(2, 3))

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        """One, since a step's gradient of q must fall into two halves of whole panels."""
        if spec.head_dim > 128:
            yield Schedule(tile_q=64, tile_kv=64, threads=256, stages=2)
        else:
            rows = 128 if spec.head_dim <= 64 else 64
            yield Schedule(tile_q=rows, tile_kv=128, threads=256, stages=3)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require_spec(spec)
        panels = tuple(ceil_div(dim, 64) for dim in (spec.head_dim, value_dim(spec)))
        require(panels in _WGMMA_PANELS, "does not take these head sizes")
        # Beside a small head a thread has twice as many pairs.
        is_custom = lower(spec).score is not None or "mask" in spec.takes
        require(
            not (is_custom and panels[0] == 1) and not _is_heavy(spec),
            "has too few registers for this variant",
        )
        for name, value in chosen_fields(next(self.candidates(spec, arch, Schedule()))).items():
            require(getattr(tiling, name) == value, f"{name} must be {value} for these heads")
        tile, step, is_wide = tiling.tile_kv, tiling.tile_q, panels[0] == 4
        # See `Shared` in templates/cuda/backward_wgmma/stages.
        item_stages, boards = (1, 4) if is_wide else (2, 2)
        shared_bytes = (
            128 * tile * (item_stages * panels[0] + panels[1])
            + tiling.stages * step * (128 * sum(panels) + _STAGED_STATISTICS_BYTES)
            + boards * tile_bytes(tile, step)
            + _BOOKKEEPING_BYTES
        )
        require_fit(arch, tiling.threads + PRODUCER_THREADS, shared_bytes)
        down, dims = tile // 16, (spec.head_dim, value_dim(spec))
        rows, values = (Patch(1, ceil_div(dim, 16), down, 1) for dim in dims)
        # Two warpgroups share the columns of wide keys.
        keys, values = (Patch(1, 8, down, 1),) * 2 if is_wide else (rows, values)
        patches = dict(
            KeyPatch=keys,
            ValuePatch=values,
            QueryPatch=_patch(step, 64, 8),
            PairPatch=Patch(1, step * down // 128, down, 1),
            OwnedQueryPatch=rows,
        )
        held = keys.registers + values.registers
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            features=self.needs,
            fast_tanh=False,
            persistent=True,
            details=dict(patches=patches, held=held, item_stages=item_stages, boards=boards),
        )


def _is_heavy(spec: Spec) -> bool:
    """Whether the variant needs many registers for values of its own."""
    lowered = lower(spec)
    nodes = walk(lowered.mask, lowered.score or lowered.mask)
    return "bias" in spec.takes or sum(level(x) == "pair" for x in nodes) > _PAIR_OPERATIONS


def _layout(spec: Spec, tiling: Tiling) -> dict[str, int]:
    """Shared memory: the owned side's two tiles, two boards of pairs, then the stages."""
    tile, step, dims = tiling.tile_kv, tiling.tile_q, (spec.head_dim, value_dim(spec))
    weights = sum(tile_bytes(tile, dim) for dim in dims)
    stages = weights + 2 * tile_bytes(tile, step)
    statistics = sum(tile_bytes(step, dim) for dim in dims)
    stage_bytes = statistics + step * _STATISTICS_BYTES
    return dict(
        owned_values=tile_bytes(tile, spec.head_dim),
        weights=weights,
        grad_dots=weights + tile_bytes(tile, step),
        stages=stages,
        staged_values=tile_bytes(step, spec.head_dim),
        staged_statistics=statistics,
        stage_bytes=stage_bytes,
        end=stages + tiling.stages * stage_bytes,
    )


def _patch(rows: int, columns: int, warps: int) -> Patch:
    """The one with the fewest products and loads. It may overhang `columns`, but not their tile."""
    patches = [
        Patch(rows // (16 * down), blocks, down, warps // down)
        for down in (8, 4, 2, 1)
        if down <= min(warps, rows // 16)
        and (blocks := ceil_div(columns, 16 * warps // down)) * (warps // down)
        <= 4 * ceil_div(columns, 64)
    ]
    require(patches, f"cannot share {rows} rows of {columns} among {warps} warps")
    return min(patches, key=lambda x: x.strips * x.blocks + x.strips + x.blocks)


def _pair_patch(keys: int, rows: int, warps: int, most_pairs: int) -> Patch:
    """Of at most so many pairs for each thread. The rows may take several rounds of it."""
    require(keys * rows >= 256 * warps, f"cannot share {keys} x {rows} pairs among {warps} warps")
    return _patch(keys, min(rows, most_pairs * 32 * warps // keys), warps)
