"""What a stored cache stands for, and how floats are stored in one."""

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array, own_values, to_host
from attngen.calls.call import Call
from attngen.spec.caches import CACHE_TYPES


def keys_and_values(call: Call) -> tuple[Array, Array]:
    """As floats, with their scales applied."""
    k = _scaled(call, "k")
    return k, k[..., : call.v_head_dim] if call.v_in_k else _scaled(call, "v")


def _scaled(call: Call, name: str) -> Array:
    values, scale = dequantized(to_host(call.arrays[name]), call.kv_dtype), f"{name}_scale"
    if not call.has(scale):
        return values
    factor = own_values(call.arrays[scale]) if scale in call.arrays else call.uniform_scales[scale]
    with np.errstate(all="ignore"):
        return np.asarray(values.astype(np.float64) * np.asarray(factor, np.float64))


def dequantized(stored: Array, kv_dtype: str) -> Array:
    """Exactly."""
    if kv_dtype in (dtypes.FLOAT8, "int8"):
        return stored.view(dtypes.numpy_dtype(kv_dtype)).astype(np.float32)
    if kv_dtype not in ("q8_0", "q4_0"):
        return stored
    blocks = _grouped(np.ascontiguousarray(stored), CACHE_TYPES[kv_dtype].block_bytes)
    steps, codes = blocks[..., :2].view("<f2").astype(np.float32), blocks[..., 2:]
    if kv_dtype == "q4_0":
        codes = np.concatenate([codes % 16, codes // 16], axis=-1) - 8
    with np.errstate(invalid="ignore"):
        return _joined(steps * codes.view(np.int8))


def quantized(values: Array, kv_dtype: str) -> Array:
    """Rounded to the nearest and saturated. Blocks are rounded as ggml rounds them."""
    kind, values = CACHE_TYPES[kv_dtype], values.astype(np.float32)
    with np.errstate(all="ignore"):
        if kind.block_bytes:
            return _joined(_blocks(_grouped(values, kind.block), kv_dtype))
        if kv_dtype == "int8":
            return np.asarray(np.rint(np.nan_to_num(values).clip(-128, 127)), np.int8)
        return _saturated(values, kv_dtype)


def token_scales(values: Array, kv_dtype: str) -> Array:
    """Those that `compute_scales` gives."""
    largest = np.abs(values.astype(np.float32)).max(axis=-1, keepdims=True)
    return np.asarray(largest / np.float32(CACHE_TYPES[kv_dtype].full_scale))


def _saturated(values: Array, dtype: str) -> Array:
    import ml_dtypes  # noqa: PLC0415

    largest = float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).max)  # type: ignore[no-untyped-call]
    return np.asarray(values.clip(-largest, largest), dtypes.numpy_dtype(dtype))


def _blocks(values: Array, kv_dtype: str) -> Array:
    extreme = np.take_along_axis(values, np.abs(values).argmax(axis=-1, keepdims=True), axis=-1)
    steps = np.abs(extreme) / 127 if kv_dtype == "q8_0" else extreme / -8
    units = np.nan_to_num(values * np.where(steps == 0, 0, 1 / steps))
    if kv_dtype == "q8_0":
        codes = np.trunc(units.astype(np.float64) + np.copysign(0.5, units)).clip(-127, 127)
        codes = codes.astype(np.int8).view(np.uint8)
    else:
        codes = (units + np.float32(8.5)).clip(0, 15).astype(np.uint8)
        codes = codes[..., :16] + 16 * codes[..., 16:]
    return np.concatenate([_saturated(steps, "float16").view(np.uint8), codes], axis=-1)


def _grouped(rows: Array, size: int) -> Array:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // size, size)


def _joined(blocks: Array) -> Array:
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])
