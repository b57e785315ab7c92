"""CUDA sm_90, for heads above 256 and latent caches: two warpgroups share the output's columns."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

from attngen.compiler.families.base import (
    SHARED_FEATURES,
    Family,
    Plan,
    Tiling,
    require,
    require_fit,
)
from attngen.compiler.families.cuda.tensor_cores import (
    WIDEST,
    TensorCorePlan,
    is_custom,
    tile_bytes,
)
from attngen.compiler.families.splitting import queries_in, split_of, splitting_cost
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec, is_packed, value_dim

_ROWS, _THREADS = 64, 256
# A thread's, for the output, the scores and a part of Q.
_FRAGMENT_REGISTERS = 216
# Barriers, and each warp's share of the work.
_SMALL_BYTES = 1024


class CudaWideWgmma(Family):
    name = "wide_wgmma"
    knobs: ClassVar = dict(tile_kv=(32, 48, 64), stages=(2, 3, 4))
    target = "cuda"
    template = "cuda/wide_wgmma.cu.jinja"
    summary = "two warpgroups that share the output's columns on wgmma, and keys that may be split"
    accepts = SHARED_FEATURES | {"v_in_k"}
    needs = ("wgmma",)

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        require(
            wanted.family or self._is_default(spec, wanted),
            "is the default only for latent caches and wide heads",
        )
        is_capped = self.decodes or spec.block_size
        tile_q = queries_in(_ROWS, spec) if is_capped else max(_ROWS // spec.q_heads_per_kv, 1)
        for tile_kv in (64, 32):
            yield Schedule(tile_q=tile_q, tile_kv=tile_kv, threads=_THREADS, stages=2)

    def _is_default(self, spec: Spec, wanted: Schedule) -> bool:
        """A schedule serves mixed batches better, but takes no latent cache."""
        return spec.v_in_k or (_is_wide(spec) and not (is_packed(spec) or wanted.batch_invariant))

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        # One warpgroup works out every score.
        return splitting_cost(spec, plan, multiprocessors, key_cost=5 if is_custom(spec) else 3.4)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        tile_kv, stages = tiling.tile_kv, tiling.stages
        require(spec.dtype != "float32", "takes only float16 and bfloat16")
        require(spec.head_dim % 8 == 0, "takes only head sizes that are multiples of 8")
        require(value_dim(spec) % 128 == 0, "takes only values of 128, 256, 384 or 512 columns")
        require(tiling.threads == _THREADS, f"needs {_THREADS} threads")
        require(tile_kv % 16 == 0 and tile_kv <= 64, "tile_kv must be a multiple of 16, up to 64")
        require(2 <= stages <= 8, "stages must be from 2 to 8")
        split = split_of(
            spec,
            tiling,
            units=_ROWS // 16,
            unit_rows=16,
            step_keys=tile_kv,
            split_keys=2048,
            filling_blocks=["//", ["*", 19, "multiprocessors"], 20],
        )
        q_bytes, k_bytes = tile_bytes(_ROWS, spec.head_dim), tile_bytes(tile_kv, spec.head_dim)
        stage_bytes = k_bytes + tile_bytes(tile_kv, 0 if spec.v_in_k else value_dim(spec))
        # At the end, the rows' results take the place of the tiles.
        tiles_bytes = max(q_bytes + stages * stage_bytes, _ROWS * (16 + 4 * value_dim(spec)))
        shared_bytes = tiles_bytes + 128 * (tile_kv + 8) + _SMALL_BYTES
        require_fit(arch, _THREADS, shared_bytes)
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            features=self.needs,
            split=replace(split, runs_alone=True),
            column_parts=2,
            details=dict(
                q_bytes=q_bytes,
                k_bytes=k_bytes,
                stage_bytes=stage_bytes,
                tiles_bytes=tiles_bytes,
                held_steps=_held_steps(spec, tile_kv),
            ),
        )


class CudaWideWgmmaDecode(CudaWideWgmma):
    name = "decode_wgmma"
    decodes = True
    k_rotations = ("inline", "prepass")

    def _is_default(self, spec: Spec, wanted: Schedule) -> bool:
        return spec.v_in_k or _is_wide(spec)


def _held_steps(spec: Spec, tile_kv: int) -> int:
    if is_custom(spec) or spec.block_size:
        return 0
    return min(
        (_FRAGMENT_REGISTERS - value_dim(spec) // 4 - tile_kv // 2) // 4, spec.head_dim // 16
    )


def _is_wide(spec: Spec) -> bool:
    return max(spec.head_dim, value_dim(spec)) > WIDEST
