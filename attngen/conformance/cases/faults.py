"""Ways in which attention kernels have gone wrong, each with the right answer spelt out."""

from typing import Any

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array
from attngen.conformance.asserts import assert_close, assert_refused, normal, qkv
from attngen.conformance.case import case
from attngen.conformance.subject import Subject
from attngen.spec.rope import Rope


def column(subject: Subject, values: Any, dtype: str | None = None) -> Array:
    """One head whose rows hold `values` in their first element."""
    array = np.zeros((1, len(values), subject.head_dim), dtypes.numpy_dtype(dtype or subject.dtype))
    array[0, :, 0] = values
    return array


def scalar_attention(
    subject: Subject, *rows: Any, dtype: str | None = None, **options: Any
) -> Array:
    """`rows` are the numbers of q, k and v."""
    q, k, v = (column(subject, values, dtype) for values in rows)
    return np.asarray(subject.attention(q, k, v, scale=1.0, **options)[0, :, 0], float)


def assert_values(found: Array, wanted: Any) -> None:
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=0)


@case()
def row_with_no_key(subject: Subject) -> None:
    out = scalar_attention(subject, [0, 0], [0, 0], [3, 5], causal=True, mask=[False, True])
    assert_values(out, [0, 5])


@case(keys={"tiles": 3 * 128, "splits": 3 * 4096})
def only_the_last_key_is_visible(subject: Subject, keys: int) -> None:
    v = [100] * (keys - 1) + [7]
    assert_values(scalar_attention(subject, [1], [1] * keys, v, window=(0, 0)), [7])
    assert_values(scalar_attention(subject, [1], [1] * keys, v, mask=np.equal(v, 7)), [7])


@case()
def no_finite_number_stands_in_for_minus_infinity(subject: Subject) -> None:
    assert_values(scalar_attention(subject, [300], [-300, 0], [1, 100], mask=[True, False]), [1])
    assert_values(
        scalar_attention(subject, [300], [-300, 0], [1, 100], causal=True, q_offset=0), [1]
    )


@case()
def lowest_float_as_a_bias(subject: Subject) -> None:
    lowest = np.finfo(np.float32).min
    assert_values(scalar_attention(subject, [0], [0, 0], [1, 3], bias=[lowest, lowest]), [2])
    assert_values(scalar_attention(subject, [0], [0, 0], [1, 3], bias=[lowest, 0.0]), [3])
    assert_values(scalar_attention(subject, [0], [0, 0], [1, 3], bias=[-np.inf, -np.inf]), [0])


@case()
def causal_at_unequal_lengths(subject: Subject) -> None:
    assert_values(scalar_attention(subject, [0, 0, 0], [0], [5], causal=True), [0, 0, 5])
    assert_values(scalar_attention(subject, [0], [0, 0], [1, 3], causal=True), [2])


@case(garbage=[np.nan, np.inf])
def garbage_past_the_lengths(subject: Subject, garbage: float) -> None:
    rest = [garbage] * 300
    out = scalar_attention(subject, [1, *rest], [1, *rest], [5, *rest], q_lens=[1], kv_lens=[1])
    assert_values(out, [5] + [0] * 300)


@case(garbage=[np.nan, np.inf])
def garbage_in_a_part_filled_page(subject: Subject, garbage: float) -> None:
    pool = np.full((3, 1, 7, subject.head_dim), garbage, subject.dtype)
    pool[1, 0, 0] = 5
    q = np.ones((1, 1, 1, subject.head_dim), subject.dtype)
    assert_values(subject.attention(q, pool, pool, page_table=[[1, 2, 0]], kv_lens=[1]), 5)


def _outside_the_middle(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (kv_idx < 37) | (kv_idx >= 290)


def _hides_the_middle(score: Any, *indices: Any) -> Any:
    return np.where(_outside_the_middle(*indices), score, -np.inf)


_KEYS = np.arange(333)
_ENDS = _outside_the_middle(0, 0, 0, _KEYS)
# The keywords of a call of 19 queries, and the keys that some query sees.
_UNSEEN = {
    "window": (dict(window=(150, 0)), _KEYS >= 164),
    "causal": (dict(causal=True, q_offset=131), _KEYS < 150),
    "band": (dict(window=(9, 5), q_offset=100), (_KEYS >= 91) & (_KEYS < 124)),
    "mask": (dict(mask=_ENDS, causal=True), _ENDS),
    "bias": (dict(bias=np.where(_ENDS, 0, -np.inf)), _ENDS),
    "bias of 16 bits": (dict(bias=np.where(_ENDS, 0, -np.inf).astype(np.float16)), _ENDS),
    "mask_mod": (dict(mask_mod=_outside_the_middle, window=(300, 0)), _ENDS & (_KEYS >= 14)),
    "score_mod": (dict(score_mod=_hides_the_middle), _ENDS),
    "rope": (dict(mask=_ENDS, rope=Rope(style="half")), _ENDS),
}


@case(call=_UNSEEN)
def garbage_in_keys_that_no_query_sees(subject: Subject, call: tuple[Any, Array]) -> None:
    options, seen = call
    q, k, v = qkv(1, 4, 19, subject.head_dim, dtype=subject.dtype, keys=(1, 2, _KEYS.size))
    for garbage in (np.nan, -np.inf):
        dirty = [np.where(seen[:, None], x, x.dtype.type(garbage)) for x in (k, v)]
        out, lse = subject.attention_state(q, *dirty, **options)
        assert_close(out, q, k, v, lse=lse, **options)
        assert_close(out, q, *dirty, lse=lse, **options)


@case()
def nan_in_a_visible_value_is_not_hidden(subject: Subject) -> None:
    out = scalar_attention(subject, [1], [1, 1, 1], [1, np.nan, 3], mask=[True, True, False])
    np.testing.assert_array_equal(out, np.nan)


@case()
def window_counts_distances(subject: Subject) -> None:
    out = scalar_attention(subject, [0] * 4, [0] * 4, [1, 2, 4, 8], window=(1, 0))
    assert_values(out, [1, 1.5, 3, 6])


@case(beyond=[-1, 0, 1])
def window_about_as_wide_as_a_tile(subject: Subject, beyond: int) -> None:
    left = subject.tile_kv + beyond
    v = np.arange(3 * left) % 5 == 0
    out = scalar_attention(subject, 0 * v, 0 * v, v, window=(left, 0))
    assert_values(out, [v[max(i - left, 0) : i + 1].mean() for i in range(len(v))])


@case()
def float16_scores_do_not_overflow(subject: Subject) -> None:
    q, k = np.full((1, 1, 64), 40, np.float16), np.full((1, 2, 64), 40, np.float16)
    v = np.repeat(np.array([[[1], [3]]], np.float16), 64, axis=2)
    assert_values(subject.attention(q, k, v, scale=1 / 8), 2)


@case()
def huge_scores(subject: Subject) -> None:
    out = scalar_attention(subject, [3e12], [7e11, 9e11, 9e11], [100, 1, 3], dtype="bfloat16")
    assert_values(out, [2])


@case()
def scores_that_keep_growing(subject: Subject) -> None:
    k = np.linspace(-60, 60, 700)
    q, k, v = (column(subject, x) for x in ([1, -1, 0.1], k, np.sin(k)))
    assert_close(subject.attention(q, k, v, scale=1.0), q, k, v, scale=1.0)


@case(score=[44, 100, 1e4])
def softcap_of_large_scores(subject: Subject, score: float) -> None:
    assert_values(scalar_attention(subject, [1], [score, -score], [1, 0], softcap=1), [0.880797])


@case()
def nan_in_a_visible_key_is_not_hidden(subject: Subject) -> None:
    q, k, v = (column(subject, values) for values in ([1], [1, np.nan, 2], [1, 2, 3]))
    for result in subject.attention_state(q, k, v):
        np.testing.assert_array_equal(result, np.nan)


@case()
def group_and_batch_indexing(subject: Subject) -> None:
    q, k = (np.zeros((2, *sizes, subject.head_dim), subject.dtype) for sizes in ((6, 3), (2, 5)))
    v = k + (10 * np.arange(2)[:, None] + np.arange(2)).astype(k.dtype)[:, :, None, None]
    wanted = 10 * np.arange(2)[:, None] + np.arange(6) // 3
    assert_values(subject.attention(q, k, v)[:, :, 0, 0], wanted)
    with assert_refused("5 query heads must be a multiple of the 2"):
        subject.attention(q[:, :5], k, v)


@case(shape={"batch": (65_537, 1), "heads": (1, 65_537)})
def grid_beyond_one_axis(subject: Subject, shape: tuple[int, ...]) -> None:
    v = normal(*shape, 1, subject.head_dim, dtype=subject.dtype)
    smallest = dict(tile_q=1, tile_kv=1)
    # Whole tiles for each of so many rows would keep a CPU driver busy for minutes.
    shrinks = subject.target == "wgsl" and subject.takes(subject.spec(), **smallest)
    np.testing.assert_array_equal(subject.compile(smallest if shrinks else {})(0 * v, v, v), v)


@case(shape=[(0, 2, 3, 3), (2, 0, 3, 3), (2, 2, 0, 3), (2, 2, 3, 0)])
def nothing_to_do(subject: Subject, shape: tuple[int, ...]) -> None:
    batch, heads, q_len, kv_len = shape
    q, k = (
        normal(batch, heads, length, subject.head_dim, dtype=subject.dtype)
        for length in (q_len, kv_len)
    )
    out, lse = subject.attention_state(q, k, k, causal=True)
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
    np.testing.assert_array_equal(lse, np.full(q.shape[:3], -np.inf, np.float32), strict=True)


@case()
def packed_sequences_with_no_keys_at_all(subject: Subject) -> None:
    q, k = (normal(length, 1, subject.head_dim, dtype=subject.dtype) for length in (3, 0))
    offsets = dict(cu_seqlens_q=[0, 1, 3], cu_seqlens_kv=[0, 0, 0])
    options = {name: subject.to_device(x) for name, x in offsets.items()}
    out = subject.attention(q, k, k, layout="bshd", mask=np.ones((2, 0), bool), **options)
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)


@case()
def empty_sequences_beside_others(subject: Subject) -> None:
    lens = [0, 1, subject.tile_kv + 1]
    v = np.stack([column(subject, np.arange(1, lens[-1] + 1))] * 3)
    out = subject.attention(0 * v, v, v, q_lens=lens[::-1], kv_lens=lens)[:, 0, :2, 0]
    assert_values(out, [[0, 0], [1, 0], [0, 0]])
    out = subject.attention(0 * v, v, v, q_lens=lens, kv_lens=lens)[:, 0, :2, 0]
    assert_values(out, [[0, 0], [1, 0], [(lens[-1] + 1) / 2] * 2])


@case()
def long_loops_are_not_cut_short(subject: Subject) -> None:
    v = np.zeros(70_000)
    v[-2:] = 35_000
    assert_values(scalar_attention(subject, [0], 0 * v, v), [1])
