"""Caches of other types than the queries', with scales, or with the values inside the keys."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.api.append import append_kv
from attngen.api.attention import attention_state
from attngen.base import dtypes
from attngen.base.arrays import Array
from attngen.conformance.asserts import assert_close, assert_sample, assert_that, normal, qkv
from attngen.conformance.case import case
from attngen.conformance.specs import CACHES, E4M3, HALF, INTERLEAVED, LATENT, PAGES, SCALED
from attngen.conformance.subject import Subject
from attngen.oracle.attention import rotated
from attngen.oracle.caches import dequantized, quantized, token_scales
from attngen.oracle.samples import FILLS
from attngen.spec.caches import CACHE_TYPES


@case(fields=CACHES)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    """The seeds give each shape of scale."""
    kernel = subject.compile(**fields)
    rows, keys = kernel.schedule.tile_q or 0, kernel.schedule.tile_kv or 0
    for seed, (fill, q_len) in enumerate(zip(FILLS, (rows + 2, 1, 5), strict=True)):
        assert_sample(kernel, q_len=q_len, kv_len=(3 + 3 * seed) * keys + 1, fill=fill, seed=seed)


@case(kv_dtype=[E4M3, "int8"], dtype=["float16", "bfloat16"])
def every_byte(subject: Subject, kv_dtype: str, dtype: str) -> None:
    """Each sequence has one key, so its output is that key's value, NaN included."""
    v = np.arange(256, dtype=np.uint8).view(dtypes.numpy_dtype(kv_dtype)).reshape(8, 1, 1, 32)
    q = normal(8, 1, 1, 32, dtype=dtype)
    out = subject.attention(q, np.zeros_like(v), v, k_scale=0.5, v_scale=0.25).astype(np.float32)
    is_exact = np.array_equal(out, v.astype(np.float32) / 4, equal_nan=True)
    assert_that(is_exact, "some byte was read as another value")


@case(dtype=["float16", "bfloat16"])
def scales_of_very_different_sizes(subject: Subject, dtype: str) -> None:
    q, k, v = qkv(1, 2, 3, 32, keys=(1, 2, 700))
    k, v = quantized(30 * k, "int8"), quantized(30 * v, "int8")
    v_scale = np.float32(2) ** np.linspace(-20, 5, 700, dtype=np.float32)[:, None]
    for scales in (v_scale, v_scale[::-1], v_scale * 2**-8):
        options = dict(k_scale=0.1, v_scale=scales, kv_lens=[690], window=(None, 300), q_offset=0)
        out = subject.attention(q.astype(dtypes.numpy_dtype(dtype)), k, v, **options)
        assert_close(out, q.astype(dtypes.numpy_dtype(dtype)), k, v, **options)


@case(
    form={
        "e4m3 by head": (E4M3, "bfloat16", 128, (1, 1, 2, 1)),
        "int8 by token": ("int8", "float16", 48, (30, 12, 2, 1)),
        "e4m3 by page": (E4M3, "bfloat16", 160, (30, 1, 1, 1)),
    }
)
def a_mixed_batch(subject: Subject, form: tuple[str, str, int, tuple[int, ...]]) -> None:
    """Runs of sequences with one tile of keys, or none, lie between the long ones."""
    kv_dtype, dtype, dim, scale_shape = form
    q_lens = [1, 133, 0, 5, 40, 17, *[1] * 24]
    kv_lens = [2400, 700, 9, 5, 1333, 0, *[0, 0, 7, 0, 150, 3] * 4]
    rng, q = np.random.default_rng(0), normal(sum(q_lens) + 3, 4, dim, dtype=dtype)
    k, v = (quantized(30 * x, kv_dtype) for x in qkv(30, 12, 2, dim)[1:])
    options: dict[str, Any] = dict(layout="bshd", causal=True, kv_lens=kv_lens)
    options |= dict(cu_seqlens_q=np.cumsum([0, *q_lens]), page_table=rng.integers(0, 30, (30, 200)))
    options |= {x: rng.uniform(0.01, 0.05, scale_shape).astype(np.float32) for x in SCALED}
    out, lse = subject.attention_state(q, k, v, **options)
    assert_close(out, q, k, v, lse=lse, **options)


@case()
def a_scale_that_is_nan_shows(subject: Subject) -> None:
    q, k, v = qkv(1, 1, 20, 32, dtype="float16")
    scale = subject.unseen(np.full((1, 1, 1, 1), np.nan, np.float32))
    state = subject.attention_state(q, *(quantized(x, "int8") for x in (k, v)), k_scale=scale)
    arrays = (np.asarray(x, np.float32) for x in state)
    assert_that(all(np.isnan(x).all() for x in arrays), "some result is a number")


@case()
def listed_latent(subject: Subject) -> None:
    fields = dict(dtype="float16", q_heads_per_kv=40, block_size=(1, 1), takes=(*PAGES, "lse"))
    assert_sample(subject.compile(**LATENT, **fields), kv_heads=1, q_len=3, kv_len=400)


@case()
def latent_with_128_heads(subject: Subject) -> None:
    kernel = subject.compile(**LATENT, dtype="bfloat16", q_heads_per_kv=128, takes=PAGES)
    assert_sample(kernel, kv_heads=1, q_len=2, kv_len=200, page_size=64)


@case(per_family=False)
def batch_invariant_beside_others(subject: Subject) -> None:
    q, k, v = qkv(9, 4, 1, 32, dtype="bfloat16", keys=(9, 1, 1500))
    k, v = quantized(k, E4M3), quantized(v, E4M3)
    # The state's float32 shows a change in the order of the sums.
    alone, together = (
        attention_state(q[:n], k[:n], v[:n], target=subject.target, batch_invariant=True).lse[0]
        for n in (1, 9)
    )
    assert_that(alone.tobytes() == together.tobytes(), "its bits depend on the batch")


@case(per_family=False)
def a_view_of_the_keys_is_a_latent_cache(subject: Subject) -> None:
    q, k, other = qkv(1, 2, 1, 576, dtype="float16", keys=(1, 1, 70))
    out = subject.attention(q, k, None, v_head_dim=512)
    assert_close(out, q, k, k[..., :512].copy())
    assert_that(subject.attention(q, k, k[..., :512]).tobytes() == out.tobytes(), "other bits")
    assert_close(subject.attention(q, k, other[..., :512]), q, k, other[..., :512])


_APPENDS = {
    **{name: (name, 96, "float32", "none") for name in ("float16", "q8_0", "q4_0")},
    "e4m3 with given scales": (E4M3, 64, "float32", "given"),
    "e4m3 with computed scales": (E4M3, 80, "bfloat16", "computed"),
    "odd int8 with computed scales": ("int8", 35, "float16", "computed"),
    "odd bfloat16": ("bfloat16", 7, "float32", "given"),
    "float32": ("float32", 8, "bfloat16", "none"),
}


@case(per_family=False, form=_APPENDS, paged=[False, True])
def append(subject: Subject, form: tuple[str, int, str, str], paged: bool) -> None:
    """The paged form also rotates."""
    kv_dtype, dim, dtype, scaling = form
    kind, held = CACHE_TYPES[kv_dtype], [3, 0]
    new = [normal(2, 2, 4, dim, dtype=dtype, seed=seed) for seed in (0, 1)]
    new[1][0, 0, 0], new[1][0, 0, 1, 2] = 0, 6e4
    before = quantized(normal(2, 2, 8, dim), kv_dtype)
    caches = [subject.to_device(before) for _ in "kv"]
    start = np.full((2, 2, 8, 1), 0.25 if scaling == "given" else 1, np.float32)
    scales = [subject.to_device(start) for _ in "kv"]
    options: dict[str, Any] = dict(kv_dtype=kv_dtype, compute_scales=scaling == "computed")
    if scaling != "none":
        options |= dict(k_scale=scales[0], v_scale=0.25 if scaling == "given" else scales[1])
    if paged:
        options |= dict(
            page_table=[[1], [0]], rope=replace(HALF, dim=6) if dim % 2 else INTERLEAVED
        )
    append_kv(caches[0], caches[1], new[0], new[1], kv_lens=held, **options)

    for name, cache, scale, rows in zip("kv", caches, scales, new, strict=True):
        wanted, wanted_scale = before.copy(), start.copy()
        for b, first in enumerate(held):
            x, place = rows[b].astype(np.float64), np.s_[b ^ paged, :, first : first + 4]
            if paged and name == "k":
                angles = np.outer(first + np.arange(4), options["rope"].inv_freq(dim))
                x = rotated(options["rope"], x, np.exp(1j * angles))
            if scaling == "computed":
                wanted_scale[place] = token_scales(x, kv_dtype)
            divisor = np.where(wanted_scale[place] == 0, 1, wanted_scale[place])
            wanted[place] = quantized(x.astype(np.float32) / divisor, kv_dtype)
        assert_that(np.allclose(scale.numpy(), wanted_scale, 1e-5, 0), f"{name}_scale is wrong")
        _assert_same_but_for_ties(*(dequantized(x, kind.name) for x in (cache.numpy(), wanted)))


def _assert_same_but_for_ties(found: Array, wanted: Array) -> None:
    """An element that lies between two stored values may go to either."""
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    differs = ~np.isclose(found, wanted, rtol=0, atol=1e-5)
    assert_that(differs.mean() < 0.005, f"{differs.sum()} elements differ")
    step = np.abs(wanted).max(axis=-1, keepdims=True) / 7
    assert_that((np.abs(found - wanted) <= step).all(), "an element is off by more than a step")


@case(per_family=False, kv_dtype=["bfloat16", E4M3])
def decoding_fills_a_latent_cache(subject: Subject, kv_dtype: str) -> None:
    """Later steps replay the first at other lengths."""
    rope = replace(INTERLEAVED, dim_offset=32, rotate="q")
    cache = subject.to_device(np.zeros((1, 1, 16, 48), dtypes.numpy_dtype(kv_dtype)))
    scale = subject.to_device(np.ones((1, 1, 16, 1), np.float32))
    shared: dict[str, Any] = dict(rope=rope, k_scale=scale if kv_dtype == E4M3 else None)
    held, keys = 0, normal(1, 1, 16, 48, dtype="bfloat16")
    for count in (3, 1, 1, 2):
        q = normal(1, 4, count, 48, dtype="bfloat16", seed=held)
        new, before = subject.to_device(keys[:, :, held : held + count]), subject.unseen([held])
        append_kv(cache, None, new, None, kv_lens=before, compute_scales=kv_dtype == E4M3, **shared)
        held += count
        options = dict(shared, v_head_dim=32, causal=True, kv_lens=subject.unseen([held]))
        out = subject.attention(subject.to_device(q), cache, None, **options)
        assert_close(out, q, cache, None, **options)
    values = dequantized(cache.numpy(), kv_dtype).astype(np.float32) * scale.numpy()
    is_near = np.allclose(values[..., :held, :32], keys[..., :held, :32], rtol=2**-4, atol=1e-4)
    assert_that(is_near, "the cache does not hold the values")
