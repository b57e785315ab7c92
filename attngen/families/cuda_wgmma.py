"""CUDA sm_90: warp-specialised wgmma, fed by TMA, on a persistent grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from attngen.arch import Arch
from attngen.families.base import SHARED_FEATURES, Family, Plan, require, require_fit
from attngen.families.tensor_cores import ALIGNMENTS, require_tensor_core_spec, tile_bytes
from attngen.lowering import lower
from attngen.schedule import Schedule
from attngen.spec import Spec, is_packed, value_dim

# Registers a thread, (producer, consumer), for each number of consumer warpgroups.
_REGISTERS = {1: (56, 256), 2: (40, 232), 3: (32, 160)}
# What a consumer needs beside its fragments: softmax state, rows' terms, loop counters.
_OVERHEAD_REGISTERS = 28
_BARRIER_BYTES = 256
_MOST_STAGES = 4


@dataclass(frozen=True)
class Details:
    consumers: int
    producer_registers: int
    consumer_registers: int
    q_stages: int
    q_bytes: int
    k_bytes: int
    v_bytes: int
    clears_v_tail: bool
    """Whether memory past a sequence's keys may hold NaN, which TMA would copy in."""


class CudaWgmma(Family):
    name = "wgmma"
    knobs: ClassVar = dict(
        tile_q=(64, 128, 192), tile_kv=(48, 64, 80, 96, 112, 128, 160, 176), stages=(2, 3)
    )
    target = "cuda"
    template = "cuda/wgmma.cu.jinja"
    summary = "warp-specialised wgmma, fed by TMA, on a persistent grid"
    accepts = SHARED_FEATURES - {"page_table"}
    needs = ("wgmma",)
    k_rotations = ("prepass",)

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        lowered = lower(spec)
        custom = lowered.score is not None or lowered.bounds.opaque
        # Small heads are bound by exponentials, and a third warpgroup hides more of them. But a
        # taller tile also wastes more along a mask's edge.
        tall = max(spec.head_dim, value_dim(spec)) <= 96 and "q_idx" not in lowered.mask.reads
        heights = (192, 128) if tall and not custom else (128,)
        for tile_q in [max(wanted.threads // 2 - 64, 1)] if wanted.threads else heights:
            for tile_kv in (128, 96, 64, 48, 32):
                if wanted.tile_kv or _fragment_registers(spec, tile_kv) <= 176 - 8 * custom:
                    yield Schedule(tile_q=tile_q, tile_kv=tile_kv, stages=2)

    def plan(self, spec: Spec, arch: Arch, schedule: Schedule) -> Plan:
        require_tensor_core_spec(spec)
        tile_q, tile_kv, stages = schedule.tile_q or 0, schedule.tile_kv or 0, schedule.stages or 0
        require(tile_q in (64, 128, 192), "tile_q must be 64, 128 or 192")
        require(tile_kv % 16 == 0 and tile_kv <= 256, "tile_kv must be a multiple of 16, up to 256")
        require(2 <= stages <= _MOST_STAGES, f"stages must be from 2 to {_MOST_STAGES}")
        consumers = tile_q // 64
        producer_registers, consumer_registers = _REGISTERS[consumers]
        needed = _fragment_registers(spec, tile_kv) + _OVERHEAD_REGISTERS
        require(
            needed <= consumer_registers,
            f"these tiles need {needed} registers a thread, and there are {consumer_registers}",
        )
        q_bytes = tile_bytes(tile_q, spec.head_dim)
        k_bytes, v_bytes = tile_bytes(tile_kv, spec.head_dim), tile_bytes(tile_kv, value_dim(spec))
        beside_q = stages * (k_bytes + v_bytes) + _BARRIER_BYTES
        # A second Q buffer lets the next tile's queries arrive while this one finishes.
        q_stages = 2 if beside_q + 2 * q_bytes <= arch.shared_bytes else 1
        threads, shared_bytes = 128 * (consumers + 1), beside_q + q_stages * q_bytes
        require_fit(arch, threads, shared_bytes)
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
            persistent=True,
            tensor_map_rows={"q": tile_q, "k": tile_kv, "v": tile_kv},
            details=Details(
                consumers=consumers,
                producer_registers=producer_registers,
                consumer_registers=consumer_registers,
                q_stages=q_stages,
                q_bytes=q_bytes,
                k_bytes=k_bytes,
                v_bytes=v_bytes,
                clears_v_tail="kv_lens" in spec.takes or is_packed(spec),
            ),
        )


def _fragment_registers(spec: Spec, tile_kv: int) -> int:
    """The output and the scores in float32, and the previous tile's weights in 16 bits."""
    return value_dim(spec) // 2 + tile_kv // 2 + tile_kv // 4
