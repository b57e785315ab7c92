"""mma.sync on 8-bit, scaled and latent caches, which both `decode_mma` and `mma` run."""

from collections.abc import Iterator
from itertools import product

from attngen.compiler.families.base import Plan, Tiling, ceil_div, require, require_fit
from attngen.compiler.families.cuda.tensor_cores import TensorCorePlan, is_custom, tile_bytes
from attngen.compiler.families.splitting import beside_others, queries_in, split_of
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, cache_type, converts_cache, value_dim

_WARP, _STRIP = 32, 16
# A thread's registers of Q and output.
_MOST_FRAGMENTS = 128
_MOST_THREADS = 384
_STAGE_BYTES = 64 * 1024
_STATIC_BYTES = 1024


def is_needed(spec: Spec) -> bool:
    return converts_cache(spec) or spec.v_in_k


def candidates(spec: Spec, wanted: Schedule, *, decodes: bool) -> Iterator[Schedule]:
    warps = _unit_warps(spec)
    if decodes and _has_registers_to_spare(spec) and wanted.threads is wanted.tile_kv is None:
        # Widening takes longer than loading, and a third warp to a scheduler hides its latencies.
        tile_q = queries_in(_MOST_THREADS // _WARP * _STRIP, spec)
        yield Schedule(tile_q=tile_q, tile_kv=_MOST_THREADS, threads=_MOST_THREADS, stages=2)
    for threads, tile_kv, stages in product((256, 128), (256, 128, 64, 32, 16), (4, 3, 2)):
        rows = (wanted.threads or threads) // (_WARP * warps) * _STRIP
        is_capped = decodes or spec.block_size
        tile_q = queries_in(rows, spec) if is_capped else max(rows // spec.q_heads_per_kv, 1)
        if (
            wanted.tile_kv
            or sum(_tile_bytes(spec, tile_kv, cache_type(spec).itemsize)) <= _STAGE_BYTES
        ):
            yield Schedule(tile_q=tile_q, tile_kv=tile_kv, threads=threads, stages=stages)


def plan(spec: Spec, arch: Arch, tiling: Tiling, *, decodes: bool) -> Plan:
    require_cache(spec)
    require(not (spec.kv_dtype and tiling.k_rotation), f"cannot rotate keys of {spec.kv_dtype}")
    threads, tile_kv, warps = tiling.threads, tiling.tile_kv, _unit_warps(spec)
    most_threads = _MOST_THREADS if _has_registers_to_spare(spec) else 256
    require(
        threads % (_WARP * warps) == 0 and threads <= most_threads,
        f"threads must be a multiple of {_WARP * warps}, and at most {most_threads}",
    )
    require(tile_kv <= threads, "tile_kv must not exceed threads")
    require(2 <= tiling.stages <= 8, "stages must be from 2 to 8")
    split = split_of(
        spec,
        tiling,
        units=threads // (_WARP * warps),
        unit_rows=_STRIP,
        step_keys=_STRIP,
        split_keys=2048,
        filling_blocks=["//", ["*", 19, "multiprocessors"], 20],
    )
    k_bytes, v_bytes = _tile_bytes(spec, tile_kv, cache_type(spec).itemsize)
    stage_bytes = k_bytes + v_bytes + 8 * tile_kv * converts_cache(spec)
    # Two sets of each thread's eight partial scores.
    exchange_bytes = 64 * threads * (warps > 1)
    partial_bytes = split.units * _STRIP * 16 * (1 + ceil_div(value_dim(spec), 4))
    # Where many units read each key, bytes are widened once for them all.
    widens = spec.kv_dtype is not None and not decodes and split.units >= 4
    wide_offset, wide_bytes = (
        tiling.stages * stage_bytes + exchange_bytes,
        _tile_bytes(spec, tile_kv, 2),
    )
    shared_bytes = max(wide_offset + widens * sum(wide_bytes), partial_bytes)
    require_fit(arch, threads, shared_bytes + _STATIC_BYTES)
    return TensorCorePlan(
        **vars(tiling),
        template="cuda/cache_mma.cu.jinja",
        shared_bytes=shared_bytes,
        features=("mma",),
        split=beside_others(split, arch, shared_bytes + _STATIC_BYTES),
        details=dict(
            unit_warps=warps,
            k_bytes=k_bytes,
            v_bytes=v_bytes,
            stage_bytes=stage_bytes,
            wide_offsets=(wide_offset, wide_bytes[0]) if widens else None,
        ),
    )


def require_cache(spec: Spec) -> None:
    kind = cache_type(spec)
    require(spec.dtype != "float32", "takes only float16 and bfloat16")
    require(spec.kv_dtype is None or kind.full_scale, f"does not take the kv_dtype {kind.name}")
    step = 16 // kind.itemsize
    require(
        spec.head_dim % step == value_dim(spec) % step == 0,
        f"takes only head sizes that are multiples of {step} for this cache",
    )


def _fragments(spec: Spec) -> int:
    return spec.head_dim // 4 + value_dim(spec) // 2


def _has_registers_to_spare(spec: Spec) -> bool:
    return (
        bool(spec.kv_dtype)
        and _fragments(spec) <= 96
        and not is_custom(spec)
        and not spec.block_size
    )


def _unit_warps(spec: Spec) -> int:
    return next((n for n in (1, 2) if _fragments(spec) <= n * _MOST_FRAGMENTS), 4)


def _tile_bytes(spec: Spec, tile_kv: int, itemsize: int) -> tuple[int, int]:
    dims = spec.head_dim, 0 if spec.v_in_k else value_dim(spec)
    k_bytes, v_bytes = (tile_bytes(tile_kv, dim * itemsize // 2) for dim in dims)
    return k_bytes, v_bytes
