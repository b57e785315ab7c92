"""CUDA sm_80 and later, for what `mma` cannot take or takes poorly: pages, float32, wide heads."""

from collections.abc import Iterator
from typing import ClassVar

from attngen.base import dtypes
from attngen.compiler.families.base import (
    Family,
    Plan,
    Ragged,
    Tiling,
    cached_keys,
    require,
    require_fit,
)
from attngen.compiler.families.cuda.tensor_cores import WIDEST, TensorCorePlan, tile_bytes
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, is_paged, value_dim

_ITEM_BYTES = 128
# Of a thread's registers: those for fragments, and those for addresses and softmax state.
_FRAGMENT_REGISTERS, _OTHER_REGISTERS = 176, 72
# Small tiles of keys leave room for other blocks, which fill this one's waits.
_KEY_TILE_BYTES = 32 * 1024


class CudaScheduledMma(Family):
    name = "mma_scheduled"
    knobs: ClassVar = dict(tile_q=(32, 64, 128), tile_kv=(16, 32, 48, 64, 96, 128))
    target = "cuda"
    template = "cuda/mma_scheduled.cu.jinja"
    summary = "a pass that makes work of the lengths, then mma.sync on gathered rows"
    needs = ("mma",)

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        is_wide = max(spec.head_dim, value_dim(spec)) > WIDEST
        is_asked = wanted.family or wanted.batch_invariant
        require(
            is_asked or is_paged(spec) or is_wide or spec.dtype == "float32",
            "is the default only for pages, float32, wide heads and batch-invariant calls",
        )
        # A wide head leaves room for one block in any case.
        most_bytes = _KEY_TILE_BYTES * (4 if is_wide else 1)
        warp_rows = 16 // _column_parts(spec)
        for tile_q in [max(wanted.threads // 32, 2) * warp_rows] if wanted.threads else (64, 32):
            for tile_kv in (64, 32, 16):
                is_roomy = _fragment_registers(spec, tile_kv) <= _FRAGMENT_REGISTERS - 32 * (
                    not is_wide
                )
                if (is_roomy and sum(_key_bytes(spec, tile_kv)) <= most_bytes) or tile_kv == 16:
                    yield Schedule(tile_q=tile_q, tile_kv=tile_kv)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        tile_q, tile_kv, parts = tiling.tile_q, tiling.tile_kv, _column_parts(spec)
        require(spec.head_dim % 8 == value_dim(spec) % 8 == 0, "takes multiples of 8 as head sizes")
        require(parts == 1 or value_dim(spec) % 128 == 0, "takes wide values of 384 or 512 columns")
        require(not (spec.rope and spec.dtype == "float32"), "does not take rope with float32")
        require(tile_q % 16 == 0 and tile_kv % 16 == 0, "tile sizes must be multiples of 16")
        threads, needed = 2 * tile_q * parts, _fragment_registers(spec, tile_kv)
        require(tile_kv <= threads <= 256, "needs a thread for each key of a tile, and at most 256")
        require(needed <= _FRAGMENT_REGISTERS, f"these tiles need {needed} fragment registers")
        q_bytes = _bytes(spec, tile_q, spec.head_dim)
        k_bytes, v_bytes = _key_bytes(spec, tile_kv)
        shared_bytes = q_bytes + k_bytes + v_bytes + _ITEM_BYTES
        require_fit(arch, threads, shared_bytes)
        registers = 256 if spec.dtype == "float32" else needed + _OTHER_REGISTERS
        by_registers = 65536 // (threads * registers)
        residents = max(min(arch.shared_bytes // shared_bytes, by_registers), 1)
        return TensorCorePlan(
            tile_q=tile_q,
            tile_kv=tile_kv,
            threads=threads,
            shared_bytes=shared_bytes,
            features=self.needs,
            fast_tanh=spec.dtype != "float32",
            ragged=Ragged(cached_keys=cached_keys(spec), residents=residents),
            column_parts=parts,
            details=dict(q_bytes=q_bytes, k_bytes=k_bytes, v_bytes=v_bytes),
        )


def _column_parts(spec: Spec) -> int:
    return 2 if value_dim(spec) > WIDEST else 1


def _fragment_registers(spec: Spec, tile_kv: int) -> int:
    return (value_dim(spec) // _column_parts(spec) + tile_kv) // 2


def _bytes(spec: Spec, rows: int, dim: int) -> int:
    return tile_bytes(rows, dim * dtypes.itemsize(spec.dtype) // 2)


def _key_bytes(spec: Spec, tile_kv: int) -> tuple[int, int]:
    return _bytes(spec, tile_kv, spec.head_dim), _bytes(spec, tile_kv, value_dim(spec))
