"""CUDA for a few queries, with and without tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from attngen.base import dtypes
from attngen.compiler.families.base import (
    SHARED_FEATURES,
    Family,
    Plan,
    Split,
    ceil_div,
    require,
    require_fit,
)
from attngen.compiler.families.cuda.tensor_cores import (
    ALIGNMENTS,
    require_tensor_core_spec,
    tile_bytes,
)
from attngen.compiler.families.splitting import (
    DECODE_TEAM_KNOBS,
    decode_team_schedules,
    decode_teams,
    queries_in,
    split_of,
)
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, is_paged, value_dim

_WARP, _STRIP = 32, 16
_STAGE_BYTES = 64 * 1024
_STATIC_BYTES = 1024


@dataclass(frozen=True)
class Details:
    block_rows: int
    k_bytes: int
    stage_bytes: int


class CudaMmaDecode(Family):
    name = "decode_mma"
    knobs: ClassVar = dict(tile_kv=(32, 64, 128), threads=(128, 256), stages=(2, 3, 4))
    target = "cuda"
    template = "cuda/decode_mma.cu.jinja"
    summary = "keys split across the device, streamed by cp.async into mma.sync"
    accepts = SHARED_FEATURES
    needs = ("mma",)
    decodes = True
    k_rotations = ("inline", "prepass")

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        # Eight warps with one large tile in flight keep a multiprocessor's stream busiest.
        # Pages take longer to address, which a third stage hides.
        depths = (3, 2) if is_paged(spec) else (2,)
        for tile_kv, threads, stages in product((128, 64, 32, 16), (256, 128), depths):
            tile_q = queries_in((wanted.threads or threads) // _WARP * _STRIP, spec)
            if wanted.tile_kv or _stage_bytes(spec, tile_kv) <= _STAGE_BYTES:
                yield Schedule(tile_q=tile_q, tile_kv=tile_kv, threads=threads, stages=stages)

    def plan(self, spec: Spec, arch: Arch, schedule: Schedule) -> Plan:
        require_tensor_core_spec(spec)
        tile_q, tile_kv = schedule.tile_q or 0, schedule.tile_kv or 0
        threads, stages = schedule.threads or 0, schedule.stages or 0
        require(threads % _WARP == 0 and threads <= 256, "takes whole warps, and at most 8")
        require(2 <= stages <= 8, "stages must be from 2 to 8")
        split = split_of(
            spec,
            schedule,
            units=threads // _WARP,
            unit_rows=_STRIP,
            step_keys=_STRIP,
            split_keys=2048,
            # One stream to a multiprocessor is fastest, and nearly all of them saturate memory.
            filling_blocks=["//", ["*", 19, "multiprocessors"], 20],
        )
        block_rows = _STRIP * ceil_div(tile_q * split.block_heads, _STRIP)
        stage_bytes = _stage_bytes(spec, tile_kv)
        tiles = stages * stage_bytes + tile_bytes(block_rows, spec.head_dim)
        shared_bytes = max(tiles, _partial_bytes(spec, split))
        require_fit(arch, threads, shared_bytes + _STATIC_BYTES)
        return Plan(
            tile_q=tile_q,
            tile_kv=tile_kv,
            threads=threads,
            stages=stages,
            shared_bytes=shared_bytes,
            dynamic_shared=True,
            alignments=ALIGNMENTS,
            features=self.needs,
            fast_tanh=True,
            split=split,
            details=Details(block_rows, tile_bytes(tile_kv, spec.head_dim), stage_bytes),
        )


class CudaGeneralDecode(Family):
    name = "decode_general"
    knobs: ClassVar = DECODE_TEAM_KNOBS
    target = "cuda"
    template = "cuda/decode_general.cu.jinja"
    summary = "keys split across the device, float32 arithmetic and no tensor cores"
    accepts = SHARED_FEATURES
    decodes = True
    k_rotations = ("inline", "prepass")

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        return decode_team_schedules(spec, wanted, _WARP)

    def plan(self, spec: Spec, arch: Arch, schedule: Schedule) -> Plan:
        teams, threads = decode_teams(spec, schedule, _WARP, longest_step=2), schedule.threads or 0
        require(threads % _WARP == 0, f"needs whole warps, and this makes {threads} threads")
        split = split_of(
            spec,
            schedule,
            units=threads // teams.lanes,
            unit_rows=teams.rows,
            step_keys=teams.step_keys,
            split_keys=1024,
            filling_blocks=["*", 2, "multiprocessors"],
        )
        require_fit(arch, threads, _partial_bytes(spec, split))
        return Plan(
            tile_q=schedule.tile_q or 0,
            tile_kv=schedule.tile_kv or 0,
            threads=threads,
            lanes=teams.lanes,
            shared_bytes=_partial_bytes(spec, split),
            dynamic_shared=True,
            alignments=dict.fromkeys(("q", "k", "v", "out"), dtypes.itemsize(spec.dtype)),
            split=split,
            details=teams,
        )


def _partial_bytes(spec: Spec, split: Split) -> int:
    return split.units * split.unit_rows * 16 * (1 + ceil_div(value_dim(spec), 4))


def _stage_bytes(spec: Spec, tile_kv: int) -> int:
    return tile_bytes(tile_kv, spec.head_dim) + tile_bytes(tile_kv, value_dim(spec))
