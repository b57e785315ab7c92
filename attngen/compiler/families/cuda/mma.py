"""CUDA prefill by mma.sync: for sm_80 and later, and for sm_75."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import ClassVar

from attngen.compiler.families.base import (
    CACHE_FEATURES,
    WITH_DROPOUT,
    Family,
    Plan,
    Tiling,
    ceil_div,
    require,
    require_fit,
)
from attngen.compiler.families.cuda import cache_mma
from attngen.compiler.families.cuda.short_mma import SHORT, short_schedules
from attngen.compiler.families.cuda.tensor_cores import (
    TensorCorePlan,
    bias_bytes,
    require_spec,
    tile_bytes,
)
from attngen.compiler.lowering import lower
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec, is_paged, value_dim

# Of a thread's 255 registers, what is left for fragments after addresses and softmax state.
_FRAGMENT_REGISTERS = 208
_CONTEXT_BYTES = 64


class CudaMma(Family):
    name = "mma"
    accepts = WITH_DROPOUT | CACHE_FEATURES
    knobs: ClassVar = dict(
        tile_q=(64, 128, 256), tile_kv=(32, 48, 64, 96, 128), threads=(64, 128, 256)
    )
    target = "cuda"
    template = "cuda/mma.cu.jinja"
    summary = "mma.sync tensor cores, and cp.async loads behind the arithmetic"
    needs = ("mma",)
    block_sizes: tuple[int, ...] = (128,)
    """The threads of a default schedule, best first."""

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        if cache_mma.is_needed(spec):
            yield from cache_mma.candidates(spec, wanted, decodes=False)
            return
        # Two strips halve the shared-memory reads for each product, so they come first.
        for block, strips in product(self.block_sizes, (2, 1)):
            tile_q = wanted.tile_q or (wanted.threads or block) * strips // 2 or 1
            threads = min(2 * tile_q // strips, 4096)
            for tile_kv in (128, 64, 32, 16) if strips == 2 else (64, 32, 16):
                fits = self._registers(spec, strips, tile_kv, threads) <= _budget(spec, strips)
                if fits or wanted.tile_kv or (strips == 1 and tile_kv == 16):
                    yield Schedule(tile_q=tile_q, tile_kv=tile_kv, threads=threads)

    def alternatives(self, spec: Spec) -> Iterator[Schedule]:
        return short_schedules(spec)

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        """More than that of a short schedule that suits the shape."""
        return lambda shape: 2 * SHORT

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        if cache_mma.is_needed(spec):
            require(not spec.dropout, "does not take dropout with such a cache")
            return cache_mma.plan(spec, arch, tiling, decodes=False)
        require_spec(spec)
        tile_q, tile_kv, threads = tiling.tile_q, tiling.tile_kv, tiling.threads
        require(tile_q % 16 == 0 and tile_kv % 16 == 0, "tile sizes must be multiples of 16")
        strips = 2 * tile_q // threads
        require(
            threads % 32 == 0 and strips in (1, 2) and strips * threads == 2 * tile_q,
            "each warp must have 16 or 32 query rows",
        )
        registers = self._registers(spec, strips, tile_kv, threads)
        require(
            registers <= min(_FRAGMENT_REGISTERS, 65536 // threads - 40),
            f"these tiles need {registers} registers a thread for their fragments alone",
        )
        k_offset = tile_bytes(tile_q, spec.head_dim)
        v_offset = k_offset + tile_bytes(tile_kv, spec.head_dim)
        bias_offset = v_offset + tile_bytes(tile_kv, value_dim(spec))
        room = arch.shared_bytes - bias_offset - _CONTEXT_BYTES
        # Staging takes cp.async.
        staged_bias = bias_bytes(spec, tiling, room) if "mma" in self.needs else 0
        context_offset = bias_offset + staged_bias
        shared_bytes = context_offset + _CONTEXT_BYTES
        require_fit(arch, threads, shared_bytes)
        q_registers = 4 * strips * ceil_div(spec.head_dim, 16)
        return TensorCorePlan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            features=self.needs,
            searches_by_warp=True,
            bias_bytes=staged_bias,
            details=dict(
                strips=strips,  # Of 16 query rows, in a warp.
                q_in_registers=threads <= 256
                and registers + q_registers <= _budget(spec, strips) - 16,
                k_offset=k_offset,
                v_offset=v_offset,
                context_offset=context_offset,
            ),
        )

    def _registers(self, spec: Spec, strips: int, tile_kv: int, threads: int) -> int:
        return strips * (value_dim(spec) + tile_kv) // 2


class CudaTuringMma(CudaMma):
    """sm_75 has no cp.async, no bfloat16, and products of half the depth."""

    name = "turing_mma"
    accepts = WITH_DROPOUT
    knobs: ClassVar = CudaMma.knobs | dict(tile_q=(32, 64, 128, 256), tile_kv=(16, 32, 48, 64, 96))
    summary = "mma.sync tensor cores, and loads that wait in registers behind the arithmetic"
    needs = ("mma_k8",)
    outdone_by = "mma"
    # Shared memory holds one block, which needs eight warps for softmax to overlap the products.
    block_sizes = (256, 128)

    def alternatives(self, spec: Spec) -> Iterator[Schedule]:
        return iter(())

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require(spec.dtype == "float16", "takes only float16")
        return super().plan(spec, arch, tiling)

    def _registers(self, spec: Spec, strips: int, tile_kv: int, threads: int) -> int:
        """With a thread's share of the tile of K or V that is on its way."""
        staged = tile_bytes(tile_kv, max(spec.head_dim, value_dim(spec))) // (4 * threads)
        return super()._registers(spec, strips, tile_kv, threads) + staged


def _budget(spec: Spec, strips: int) -> int:
    """Fragment registers in a default schedule: custom code needs room for its own values."""
    lowered = lower(spec)
    custom = lowered.score is not None or lowered.bounds.opaque or is_paged(spec)
    return 192 - 16 * strips * (custom or spec.dropout > 0)
