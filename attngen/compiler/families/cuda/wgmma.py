"""CUDA sm_90: warp-specialised wgmma, fed by TMA, on a persistent grid."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

from attngen.compiler.families.base import (
    CACHE_FEATURES,
    WITH_DROPOUT,
    Family,
    Plan,
    Ragged,
    Tiling,
    cached_keys,
    require,
    require_fit,
)
from attngen.compiler.families.cuda import cache_mma
from attngen.compiler.families.cuda.short_wgmma import hopper_short_schedules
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
from attngen.spec import Spec, converts_cache, is_packed, is_paged, value_dim
from attngen.spec.operands import SCALES

# What a consumer needs beside its fragments: softmax state, rows' terms, loop counters.
_OVERHEAD_REGISTERS = 28
_MOST_STAGES = 4
# Tiles of an 8-bit cache that are on their way, or wait to be widened.
_FEWEST_SLOTS, _MOST_SLOTS = 3, 8
_WIDENER_REGISTERS, _ROTATOR_REGISTERS = 40, 56
# A producer that searches a summary's lists takes some from its two consumers.
_SEARCHING_REGISTERS = 56, 224
# Fitted to a sweep of tiles and shapes on Hopper. The unit is one key's time in a step of 64 rows.
_TILE_COST, _STEP_COST = 96, 16
# The scheduling pass and the joining of splits; and a key's time with them.
_SCHEDULE_COST, _SCHEDULED_RATE = 3000, 2.6
_ROW_COSTS = {64: 1.56, 128: 2.0}
# A third warpgroup hides exponentials, so it pays most on small heads: the cost up to each size.
_TALL_COSTS = {80: 2.62, 96: 2.81, 128: 2.9}


class CudaWgmma(Family):
    name = "wgmma"
    # A thread's, in the producer and in a consumer, for each number of consumer warpgroups.
    registers: ClassVar = {1: (56, 256), 2: (40, 232), 3: (32, 160)}
    barrier_bytes = 256
    knobs: ClassVar = dict(
        tile_q=(64, 128, 192), tile_kv=(48, 64, 80, 96, 112, 128, 160, 176), stages=(2, 3)
    )
    target = "cuda"
    template = "cuda/wgmma.cu.jinja"
    summary = "warp-specialised wgmma, fed by TMA, on a persistent grid"
    accepts = WITH_DROPOUT - {"page_table"}
    needs = ("wgmma",)
    k_rotations: tuple[str, ...] = ("prepass",)

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        lowered, custom = lower(spec), is_custom(spec)
        # Small heads are bound by exponentials, and a third warpgroup hides more of them. But a
        # taller tile also wastes more along a mask's edge.
        tall = _head_size(spec) <= 96 and "q_idx" not in lowered.mask.reads
        heights = (192, 128) if tall and not custom else (128,)
        for tile_q in [max(wanted.threads // 2 - 64, 1)] if wanted.threads else heights:
            for tile_kv in (128, 96, 64, 48, 32):
                if wanted.tile_kv or _is_roomy(spec, tile_kv):
                    yield Schedule(tile_q=tile_q, tile_kv=tile_kv, stages=2)

    def alternatives(self, spec: Spec) -> Iterator[Schedule]:
        # Short tiles fill the device when there are few rows, and narrow ones pad short rows less.
        yield from (Schedule(tile_q=64), Schedule(tile_q=128))
        for tile_kv in (112, 80):
            if _is_roomy(spec, tile_kv):
                yield Schedule(tile_q=128, tile_kv=tile_kv)
        yield from hopper_short_schedules(spec)
        # The cost knows only these two masks, and a narrow one wastes most of a tall tile.
        plain = replace(spec, mask_mod=None, window=None)
        masks = [lower(replace(plain, causal=causal)).mask for causal in (False, True)]
        if any(lower(spec).mask is mask for mask in masks):
            yield Schedule(family=CudaScheduledWgmma.name)
            yield from _splitting_schedules(spec)
            if _head_size(spec) <= max(_TALL_COSTS) and not is_custom(spec):
                yield Schedule(tile_q=192)

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        tile_q, tile_kv, dim = plan.tile_q, plan.tile_kv, _head_size(spec)
        rate = _ROW_COSTS.get(tile_q) or min(c for d, c in _TALL_COSTS.items() if dim <= d)
        key_cost, is_causal = (tile_kv + _STEP_COST) / tile_kv, "q_idx" in lower(spec).mask.reads

        def estimate(shape: Shape) -> float:
            batch, heads, q_len, kv_len = shape
            q_tiles = -(-q_len // tile_q)
            waves = batch * heads * q_tiles / multiprocessors
            longest = _TILE_COST + key_cost * (kv_len + -kv_len % tile_kv)
            if not (is_causal and q_tiles):
                return rate * math.ceil(waves) * longest
            # Long tiles go first, so the short ones even out the last wave.
            mean = _TILE_COST + key_cost * _mean_causal_keys(plan, shape, q_tiles)
            # But after many earlier keys, none is short.
            shortest = key_cost * (kv_len - q_len)
            return rate * max(longest, waves * mean, math.ceil(waves) * shortest)

        return estimate

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require_spec(spec)
        tile_q, tile_kv, stages = tiling.tile_q, tiling.tile_kv, tiling.stages
        require(tile_q in (64, 128, 192), "tile_q must be 64, 128 or 192")
        require(tile_kv % 16 == 0 and tile_kv <= 256, "tile_kv must be a multiple of 16, up to 256")
        require(2 <= stages <= _MOST_STAGES, f"stages must be from 2 to {_MOST_STAGES}")
        consumers = tile_q // 64
        # ptxas holds each instruction to the registers that a thread starts with.
        require(
            consumers < 3 or value_dim(spec) <= 192, "tile_q=192 takes values of up to 192 columns"
        )
        producer_registers, consumer_registers = self.registers[consumers]
        if consumers == 2 and lower(spec).bounds.opaque and (spec.mask_mod or spec.block_size):
            producer_registers, consumer_registers = _SEARCHING_REGISTERS
        if preparer := _preparer_registers(spec, tiling.k_rotation):
            consumer_registers = min((512 - producer_registers - preparer) // consumers, 256)
        needed = _fragment_registers(spec, tile_kv) + _OVERHEAD_REGISTERS
        require(
            needed <= consumer_registers,
            f"these tiles need {needed} registers a thread, and there are {consumer_registers}",
        )
        q_bytes = tile_bytes(tile_q, spec.head_dim)
        k_bytes, v_bytes = tile_bytes(tile_kv, spec.head_dim), tile_bytes(tile_kv, value_dim(spec))
        beside_q = stages * (k_bytes + v_bytes) + self.barrier_bytes
        beside_q += _queue_bytes(spec, tiling, _FEWEST_SLOTS)
        staged_bias = bias_bytes(spec, tiling, arch.shared_bytes - beside_q - q_bytes)
        beside_q += staged_bias
        # A second Q buffer lets the next tile's queries arrive while this one finishes.
        q_stages = 2 if beside_q + 2 * q_bytes <= arch.shared_bytes else 1
        threads = 128 * (consumers + 1 + bool(preparer))
        beside_queue = beside_q + q_stages * q_bytes - _queue_bytes(spec, tiling, _FEWEST_SLOTS)
        slots = _slots(spec, tiling, arch.shared_bytes - beside_queue)
        shared_bytes = beside_queue + _queue_bytes(spec, tiling, slots)
        require_fit(arch, threads, shared_bytes)
        return TensorCorePlan(
            **vars(replace(tiling, threads=threads)),
            shared_bytes=shared_bytes,
            features=self.needs,
            persistent=True,
            searches_by_warp=True,
            bias_bytes=staged_bias,
            tensor_map_rows={"q": tile_q, "k": tile_kv, "v": tile_kv},
            details=dict(
                consumers=consumers,
                producer_registers=producer_registers,
                consumer_registers=consumer_registers,
                q_stages=q_stages,
                q_bytes=q_bytes,
                k_bytes=k_bytes,
                v_bytes=v_bytes,
                slots=slots,
                slot_bytes=_slot_bytes(spec, tile_kv),
                preparer_registers=preparer,
                clears_v_tail=may_load_unseen_values(spec),
            ),
        )


class CudaScheduledWgmma(CudaWgmma):
    name = "wgmma_scheduled"
    knobs: ClassVar = dict(tile_q=(64, 128), tile_kv=(48, 64, 96, 128), stages=(2, 3))
    summary = "a pass that makes work of the lengths, then warp-specialised wgmma on gathered rows"
    accepts = WITH_DROPOUT | (CACHE_FEATURES - {"v_in_k"})
    k_rotations = ("prepass", "inline")
    # The producer's warps work out items and addresses, and items pass through shared memory.
    registers: ClassVar = {1: (56, 256), 2: (56, 224)}
    barrier_bytes = 1280

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        is_ragged = is_packed(spec) or is_paged(spec) or converts_cache(spec)
        require(
            wanted.family or wanted.batch_invariant or is_ragged,
            "is the default only for packed, paged and batch-invariant calls, and 8-bit caches",
        )
        suppliers = 1 + bool(_preparer_registers(spec, wanted.k_rotation))
        least = 128 * (suppliers + 1)
        require((wanted.threads or least) >= least, f"needs at least {least} threads")
        tile_q = wanted.threads // 2 - 64 * suppliers if wanted.threads else 128
        for tile_kv in (128, 96, 64, 48, 32):
            if wanted.tile_kv or _is_roomy(spec, tile_kv, suppliers):
                yield Schedule(tile_q=tile_q, tile_kv=tile_kv, stages=2)

    def alternatives(self, spec: Spec) -> Iterator[Schedule]:
        return iter(())

    def cost(self, spec: Spec, plan: Plan, multiprocessors: int) -> Callable[[Shape], float]:
        """It follows the scheduling pass, for sequences that are alike."""
        strips, group = plan.tile_q // 16, spec.q_heads_per_kv

        def estimate(shape: Shape) -> float:
            batch, heads, q_len, keys = shape
            head_blocks = -(-group // (strips // -(-q_len // 16) or 1)) if q_len else 1
            tiles = batch * heads // group * head_blocks * -(-q_len // plan.tile_q)
            splits = _scheduled_splits(max(tiles, 1), multiprocessors)
            splits = min(splits, keys // Ragged.least_split_keys) or 1
            if splits == 1 and head_blocks == group:
                return math.inf
            waves = math.ceil(tiles * splits / multiprocessors)
            return _SCHEDULE_COST + _SCHEDULED_RATE * waves * (2 * _TILE_COST + keys / splits)

        return estimate

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        require(max(tiling.tile_q, tiling.tile_kv) <= 128, "tile_q and tile_kv go up to 128")
        if converts_cache(spec):
            cache_mma.require_cache(spec)
            require(spec.kv_dtype, "takes scales only with an 8-bit cache")
            require(not spec.block_size, "leaves key_blocks on this cache to a kernel that gathers")
        ragged = Ragged(cached_keys=cached_keys(spec))
        plan = super().plan(spec, arch, tiling)
        # Its producer has no registers for searching a mask.
        return replace(plan, tensor_map_rows={}, ragged=ragged, searches_by_warp=False)


def _splitting_schedules(spec: Spec) -> Iterator[Schedule]:
    """They split the keys of a few rows with no scheduling pass, and join them sooner."""
    # Their cost counts neither a mask's summary nor the gathering of listed keys.
    if "mask" in spec.takes or spec.block_size:
        return
    if value_dim(spec) % 128 == 0:
        yield Schedule(family="wide_wgmma")
    elif not (spec.rope and spec.rope.rotate == "qk"):  # Each tile of rows would turn every key.
        yield Schedule(family="decode_mma", tile_q=max(32 // spec.q_heads_per_kv, 1))


def _scheduled_splits(tiles: int, multiprocessors: int) -> int:
    """What `schedule` in templates/cuda/lib/ragged finds."""
    if 2 * tiles <= multiprocessors or multiprocessors / 1.1 <= tiles <= multiprocessors:
        return multiprocessors // tiles
    return math.ceil(multiprocessors / (0.51 * tiles))


def _head_size(spec: Spec) -> int:
    return max(spec.head_dim, value_dim(spec))


def _preparer_registers(spec: Spec, k_rotation: str | None) -> int:
    """Of a warpgroup that widens or rotates tiles before the consumers get them, if one does."""
    if k_rotation == "inline":
        return _ROTATOR_REGISTERS
    return _WIDENER_REGISTERS * converts_cache(spec)


def _slot_bytes(spec: Spec, tile_kv: int) -> int:
    return tile_bytes(tile_kv, _head_size(spec) // 2)


def _queue_bytes(spec: Spec, tiling: Tiling, slots: int) -> int:
    """What an 8-bit cache adds: the slots, and a ring of scales."""
    scales = sum(name in spec.takes for name in SCALES) * (tiling.stages + slots // 2 + 2)
    needed = slots * _slot_bytes(spec, tiling.tile_kv) + 4 * tiling.tile_kv * scales
    return needed * converts_cache(spec)


def _slots(spec: Spec, tiling: Tiling, room: int) -> int:
    fitting = (n for n in range(_MOST_SLOTS, 0, -1) if _queue_bytes(spec, tiling, n) <= room)
    return max(next(fitting, 0), _FEWEST_SLOTS)


def _is_roomy(spec: Spec, tile_kv: int, suppliers: int = 1) -> bool:
    """Whether two consumers have registers to spare."""
    room = 176 - 12 * (suppliers - 1) - 8 * (is_custom(spec) or spec.dropout > 0)
    return _fragment_registers(spec, tile_kv) <= room


def _mean_causal_keys(plan: Plan, shape: Shape, q_tiles: int) -> float:
    """The keys, padding included, that a tile of queries visits."""
    before = shape.kv_len - shape.q_len
    if q_tiles > 16:
        padding = (plan.tile_kv - math.gcd(plan.tile_q, plan.tile_kv)) / 2
        return max(before + plan.tile_q * (q_tiles + 1) / 2, 0) + padding
    ends = [*range(before + plan.tile_q, shape.kv_len, plan.tile_q), shape.kv_len]
    return sum([end + -end % plan.tile_kv for end in ends if end > 0]) / q_tiles


def _fragment_registers(spec: Spec, tile_kv: int) -> int:
    """The output and the scores in float32, and the previous tile's weights in 16 bits."""
    return value_dim(spec) // 2 + tile_kv // 2 + tile_kv // 4
