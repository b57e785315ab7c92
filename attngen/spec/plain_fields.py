"""The checks of those fields of a Spec that stand by themselves."""

from attngen.base import checks, dtypes
from attngen.base.errors import InputError
from attngen.spec.caches import CACHE_TYPES

MAX_BLOCK_SIZE = 2**16

Window = tuple[int | None, int | None]


def checked_window(window: object) -> Window | None:
    if window is None:
        return None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InputError(
            f"window must be a pair (left, right) of inclusive distances; found "
            f"{checks.shown(window)}. Libraries disagree on what one number means: for the last "
            "W keys, the query's own included, write (W - 1, 0)."
        )
    left, right = (
        None if distance is None else checks.integer(f"window's {side} distance", distance, 0)
        for side, distance in zip(("left", "right"), window, strict=True)
    )
    return None if left is None and right is None else (left, right)


def checked_softcap(softcap: object) -> float | None:
    if softcap is None:
        return None
    cap = checks.finite("softcap", softcap)
    if not 1e-30 <= cap <= 1e30:
        raise InputError(f"softcap must be from 1e-30 to 1e30, or None for no cap; found {cap}.")
    return cap


def checked_dropout(dropout: object) -> float:
    chance = 0.0 if dropout is None else checks.finite("dropout", dropout)
    if not 0 <= chance <= 1 - 2**-24:
        raise InputError(f"dropout must be at least 0, and below 1; found {chance}.")
    return chance


def checked_kv_dtype(kv_dtype: object, dtype: object) -> str | None:
    if kv_dtype is None or (name := dtypes.name_of(kv_dtype)) == dtypes.name_of(dtype):
        return None
    return checks.one_of("kv_dtype", name, CACHE_TYPES)


def checked_bias_dtype(bias_dtype: object) -> str | None:
    if bias_dtype is None or (name := dtypes.name_of(bias_dtype)) == "float32":
        return None
    return checks.one_of("bias_dtype", name, dtypes.KERNEL_DTYPES)


def checked_block_size(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError(f"block_size must be a pair (rows, keys); found {checks.shown(size)}.")
    rows, keys = (
        checks.integer(f"block_size's {name}", count, 1, MAX_BLOCK_SIZE)
        for name, count in zip(("rows", "keys"), size, strict=True)
    )
    return rows, keys
