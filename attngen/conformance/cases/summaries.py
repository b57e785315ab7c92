"""Masks that read tables, at lengths where bounds settle most tiles and pairs are tried in few."""

from typing import Any

import numpy as np

from attngen.conformance.asserts import assert_close, assert_sample, qkv
from attngen.conformance.case import case
from attngen.conformance.gradient_checks import assert_gradients
from attngen.conformance.subject import Subject
from attngen.oracle.samples import make_sample

_KEYS = 9000
_RNG = np.random.default_rng(0)
_IDS = np.sort(_RNG.integers(0, 30, (2, _KEYS)))
_SCATTERED = _RNG.integers(-(2**29), 2**29, 12)[_IDS * 7 % 12]
_KEEP = _RNG.random((2, _KEYS // 32 + 1, _KEYS // 64 + 1)) < 0.1

MASKS: dict[str, dict[str, Any]] = {
    "window and documents": dict(
        window=(16, 0),
        mask_mod=lambda b, h, q, kv, *, ids: ids[q] == ids[kv],
        inputs={"ids": _IDS[0]},
    ),
    "documents that return": dict(
        mask_mod=lambda b, h, q, kv, *, ids: (ids[h, q] == ids[h, kv]) | (kv < 3),
        inputs={"ids": _SCATTERED},
    ),
    "arithmetic on entries": dict(
        mask_mod=lambda b, h, q, kv, *, ids: abs(2 * ids[q] - ids[kv] - 9) <= kv % 2,
        inputs={"ids": _IDS[1]},
    ),
    "blocks": dict(
        causal=True,
        mask_mod=lambda b, h, q, kv, *, keep: keep[h, q // 32, kv // 64],
        inputs={"keep": _KEEP},
    ),
    "blocks with no table": dict(
        mask_mod=lambda b, h, q, kv: abs(q // 128 % 8 - kv // 128 % 8) < 2
    ),
}


@case(options=MASKS)
def long_sequences(subject: Subject, options: dict[str, Any]) -> None:
    q, k, v = qkv(1, 2, 200, subject.head_dim, dtype=subject.dtype, keys=(1, 2, _KEYS))
    for q_offset in (0, 4000, _KEYS - 200):
        out = subject.attention(q, k, v, q_offset=q_offset, **options)
        assert_close(out, q, k, v, q_offset=q_offset, **options)


@case(
    per_family=False,
    mask_mod={
        "of each index": lambda b, h, q, kv: (q ^ 1) + (kv ^ 1) >= 100,
        "of blocks": lambda b, h, q, kv: ((q // 8) ^ (kv // 8)) + 1 > 2,
    },
)
def arithmetic_on_bit_operations(subject: Subject, mask_mod: Any) -> None:
    """Their bounds may be all integers, and must not wrap."""
    kernel = subject.compile(mask_mod=mask_mod)
    assert_sample(kernel, q_len=150, kv_len=150)
    assert_gradients(subject, kernel, make_sample(kernel.spec, q_len=150, kv_len=150))
