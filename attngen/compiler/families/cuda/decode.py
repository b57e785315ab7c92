"""CUDA for a few queries, with and without tensor cores."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import ClassVar

from attngen.compiler.families.base import (
    CACHE_FEATURES,
    SHARED_FEATURES,
    WITH_DROPOUT,
    Family,
    Plan,
    Split,
    Tiling,
    ceil_div,
    require,
    require_fit,
)
from attngen.compiler.families.cuda import cache_mma
from attngen.compiler.families.cuda.storage import element_alignments
from attngen.compiler.families.cuda.tensor_cores import TensorCorePlan, require_spec, tile_bytes
from attngen.compiler.families.splitting import (
    DECODE_TEAM_KNOBS,
    beside_others,
    decode_team_schedules,
    decode_teams,
    queries_in,
    split_of,
    splitting_cost,
    team_split,
)
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec, is_paged, value_dim

_WARP, _STRIP = 32, 16
_STAGE_BYTES = 64 * 1024
_STATIC_BYTES = 1024


class CudaMmaDecode(Family):
    name = "decode_mma"
    accepts = SHARED_FEATURES | CACHE_FEATURES
    knobs: ClassVar = dict(tile_kv=(32, 64, 128), threads=(128, 256), stages=(2, 3, 4))
    target = "cuda"
    template = "cuda/decode_mma.cu.jinja"
    summary = "keys split across the device, streamed by cp.async into mma.sync"
    needs = ("mma",)
    decodes = True
    k_rotations = ("inline", "prepass")

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        if cache_mma.is_needed(spec):
            yield from cache_mma.candidates(spec, wanted, decodes=True)
            return
        # Eight warps with one large tile in flight keep a multiprocessor's stream busiest.
        # Pages take longer to address, which a third stage hides.
        depths = (3, 2) if is_paged(spec) else (2,)
        shapes = product((128, 64, 32, 16), (256, 128), depths)
        if spec.block_size and spec.block_size[0] * spec.q_heads_per_kv <= 4 * _STRIP:
            # Lists are short, so blocks share a multiprocessor, and hide each other's start.
            shapes = product((64, 32, 16), (128,), (2,))
        for tile_kv, threads, stages in shapes:
            tile_q = queries_in((wanted.threads or threads) // _WARP * _STRIP, spec)
            if wanted.tile_kv or _stage_bytes(spec, tile_kv) <= _STAGE_BYTES:
                yield Schedule(tile_q=tile_q, tile_kv=tile_kv, threads=threads, stages=stages)

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        return splitting_cost(spec, plan, multiprocessors, key_cost=3.0)

    def for_short_streams(self, spec: Spec) -> Schedule | None:
        if cache_mma.is_needed(spec) or spec.block_size:
            return None
        return Schedule(decode=True, family=self.name, tile_kv=32, threads=64, stages=2)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        if cache_mma.is_needed(spec):
            return cache_mma.plan(spec, arch, tiling, decodes=True)
        require_spec(spec)
        tile_q, tile_kv = tiling.tile_q, tiling.tile_kv
        threads, stages = tiling.threads, tiling.stages
        require(threads % _WARP == 0 and threads <= 256, "takes whole warps, and at most 8")
        require(2 <= stages <= 8, "stages must be from 2 to 8")
        split = split_of(
            spec,
            tiling,
            units=threads // _WARP,
            unit_rows=_STRIP,
            step_keys=_STRIP,
            split_keys=2048,
            # One stream to a multiprocessor is fastest, and nearly all of them saturate memory.
            filling_blocks=["//", ["*", 19, "multiprocessors"], 20],
        )
        block_rows = _STRIP * ceil_div(tile_q * split.block_heads, _STRIP)
        k_bytes, stage_bytes = tile_bytes(tile_kv, spec.head_dim), _stage_bytes(spec, tile_kv)
        tiles = stages * stage_bytes + tile_bytes(block_rows, spec.head_dim)
        shared_bytes = max(tiles, _partial_bytes(spec, split))
        require_fit(arch, threads, shared_bytes + _STATIC_BYTES)
        # Such threads take over 128 registers, so two blocks of eight warps do not fit.
        is_heavy = max(spec.head_dim, value_dim(spec)) > 64 or tiling.k_rotation == "inline"
        split = replace(split, runs_alone=is_heavy and threads == 256)
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            features=self.needs,
            split=beside_others(split, arch, shared_bytes + _STATIC_BYTES),
            details=dict(block_rows=block_rows, k_bytes=k_bytes, stage_bytes=stage_bytes),
        )


class CudaGeneralDecode(Family):
    name = "decode_general"
    accepts = WITH_DROPOUT | CACHE_FEATURES
    knobs: ClassVar = DECODE_TEAM_KNOBS
    target = "cuda"
    template = "cuda/decode_general.cu.jinja"
    summary = "keys split across the device, float32 arithmetic and no tensor cores"
    decodes = True
    k_rotations = ("inline", "prepass")

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        return decode_team_schedules(spec, wanted, _WARP)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        teams, threads = decode_teams(spec, tiling, _WARP, longest_step=2), tiling.threads
        require(threads % _WARP == 0, f"needs whole warps, and this makes {threads} threads")
        split = team_split(spec, tiling, teams, filling_blocks=["*", 2, "multiprocessors"])
        require_fit(arch, threads, _partial_bytes(spec, split))
        return Plan(
            **vars(tiling),
            shared_bytes=_partial_bytes(spec, split),
            alignments=element_alignments(spec),
            split=split,
            details=teams,
        )


def _partial_bytes(spec: Spec, split: Split) -> int:
    return split.units * split.unit_rows * 16 * (1 + ceil_div(value_dim(spec), 4))


def _stage_bytes(spec: Spec, tile_kv: int) -> int:
    return tile_bytes(tile_kv, spec.head_dim) + tile_bytes(tile_kv, value_dim(spec))
