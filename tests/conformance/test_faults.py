"""Ways in which attention kernels have gone wrong, each with the right answer spelt out."""

import numpy as np
import pytest

import attngen as ag
from attngen import dtypes
from tests.backends import assert_close, normal, qkv


def column(values, dtype):
    """One head whose rows hold `values` in their first element. Tensor cores need 8 to a row."""
    array = np.zeros((1, len(values), 8), dtypes.numpy_dtype(dtype))
    array[0, :, 0] = values
    return array


def scalar_attention(backend, q, k, v, dtype=None, **options):
    arrays = (column(values, dtype or backend.dtype) for values in (q, k, v))
    return backend.attention(*arrays, scale=1.0, **options)[0, :, 0].astype(float)


def assert_values(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=0)


def test_row_with_no_key(backend):
    out = scalar_attention(backend, [0, 0], [0, 0], [3, 5], causal=True, mask=[False, True])
    assert_values(out, [0, 5])


def test_only_the_last_of_several_tiles_is_visible(backend):
    keys = 3 * 128
    v = [100] * (keys - 1) + [7]
    assert_values(scalar_attention(backend, [1], [1] * keys, v, window=(0, 0)), [7])
    assert_values(scalar_attention(backend, [1], [1] * keys, v, mask=np.equal(v, 7)), [7])


def test_no_finite_number_stands_in_for_minus_infinity(backend):
    assert_values(scalar_attention(backend, [300], [-300, 0], [1, 100], mask=[True, False]), [1])
    assert_values(
        scalar_attention(backend, [300], [-300, 0], [1, 100], causal=True, q_offset=0), [1]
    )


def test_lowest_float_as_a_bias(backend):
    lowest = np.finfo(np.float32).min
    assert_values(scalar_attention(backend, [0], [0, 0], [1, 3], bias=[lowest, lowest]), [2])
    assert_values(scalar_attention(backend, [0], [0, 0], [1, 3], bias=[lowest, 0.0]), [3])
    assert_values(scalar_attention(backend, [0], [0, 0], [1, 3], bias=[-np.inf, -np.inf]), [0])


def test_causal_at_unequal_lengths(backend):
    assert_values(scalar_attention(backend, [0, 0, 0], [0], [5], causal=True), [0, 0, 5])
    assert_values(scalar_attention(backend, [0], [0, 0], [1, 3], causal=True), [2])


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_past_the_lengths(backend, garbage):
    rest = [garbage] * 300
    out = scalar_attention(backend, [1, *rest], [1, *rest], [5, *rest], q_lens=[1], kv_lens=[1])
    assert_values(out, [5] + [0] * 300)


def test_window_counts_distances(backend):
    out = scalar_attention(backend, [0] * 4, [0] * 4, [1, 2, 4, 8], window=(1, 0))
    assert_values(out, [1, 1.5, 3, 6])


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_window_about_as_wide_as_a_tile(backend, beyond):
    left = backend.compile(head_dim=8).schedule.tile_kv + beyond
    v = np.arange(3 * left) % 5 == 0
    out = scalar_attention(backend, 0 * v, 0 * v, v, window=(left, 0))
    assert_values(out, [v[max(i - left, 0) : i + 1].mean() for i in range(len(v))])


def test_float16_scores_do_not_overflow(backend):
    q, k = np.full((1, 1, 64), 40, np.float16), np.full((1, 2, 64), 40, np.float16)
    v = np.repeat(np.float16([[[1], [3]]]), 64, axis=2)
    assert_values(backend.attention(q, k, v, scale=1 / 8), 2)


def test_huge_scores(backend):
    out = scalar_attention(backend, [3e12], [7e11, 9e11, 9e11], [100, 1, 3], dtype="bfloat16")
    assert_values(out, [2])


def test_scores_that_keep_growing(backend):
    k = np.linspace(-60, 60, 700)
    q, k, v = (column(x, backend.dtype) for x in ([1, -1, 0.1], k, np.sin(k)))
    assert_close(backend.attention(q, k, v, scale=1.0), q, k, v, scale=1.0)


@pytest.mark.parametrize("score", [44, 100, 1e4])
def test_softcap_of_large_scores(backend, score):
    assert_values(scalar_attention(backend, [1], [score, -score], [1, 0], softcap=1), [0.880797])


def test_nan_in_a_visible_key_is_not_hidden(backend):
    assert np.isnan(scalar_attention(backend, [1], [1, np.nan, 2], [1, 2, 3])).all()


def test_group_and_batch_indexing(backend):
    q, k = np.zeros((2, 6, 3, 8), backend.dtype), np.zeros((2, 2, 5, 8), backend.dtype)
    v = k + (10 * np.arange(2)[:, None] + np.arange(2)).astype(k.dtype)[:, :, None, None]
    wanted = 10 * np.arange(2)[:, None] + np.arange(6) // 3
    assert_values(backend.attention(q, k, v)[:, :, 0, 0], wanted)
    with pytest.raises(ag.InputError, match="5 query heads must be a multiple of the 2"):
        backend.attention(q[:, :5], k, v)


def test_strided_host_arrays(backend):
    q, k, v = qkv(2, 3, 37, 16, dtype=backend.dtype)
    shifted = normal(q.size + 1, dtype=backend.dtype)[1:].reshape(q.shape)
    for views in (
        (np.asfortranarray(q), k[:, :, ::-1], np.broadcast_to(v[:1, :1], v.shape)),
        (shifted, k[::-1], v[..., ::-1].astype(v.dtype.newbyteorder())),
    ):
        packed = [np.ascontiguousarray(x, q.dtype) for x in views]
        np.testing.assert_array_equal(backend.attention(*views), backend.attention(*packed))


@pytest.mark.parametrize("shape", [(65_537, 1), (1, 65_537)], ids=["batch", "heads"])
def test_grid_beyond_one_axis(backend, shape):
    v = normal(*shape, 1, 8, dtype=backend.dtype)
    small = dict(tile_q=1, tile_kv=1) if backend.target == "wgsl" else {}
    np.testing.assert_array_equal(backend.compile(small, head_dim=8)(0 * v, v, v), v)


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_nothing_to_do(backend, batch, q_len, kv_len):
    q, k = (normal(batch, 2, length, 16, dtype=backend.dtype) for length in (q_len, kv_len))
    out, lse = ag.attention_state(q, k, k, causal=True, **backend.placement())
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
    np.testing.assert_array_equal(lse, np.full(q.shape[:3], -np.inf, np.float32), strict=True)


def test_long_loops_are_not_cut_short(backend):
    v = np.zeros(70_000)
    v[-2:] = 35_000
    assert_values(scalar_attention(backend, [0], 0 * v, v), [1])


def test_bad_lengths_on_the_device_are_clamped(backend):
    q, k, v = qkv(3, 1, 140, 16, dtype=backend.dtype)
    wild = dict(q_lens=[2**31 - 1, 9, -5], kv_lens=[141, -(2**31), 7], q_offset=[2**31 - 1, 0, -9])
    on_device = {name: ag.to_device(x, target=backend.target) for name, x in wild.items()}
    out = backend.attention(q, k, v, causal=True, **on_device)
    tame = dict(q_lens=[140, 9, 0], kv_lens=[140, 0, 7], q_offset=[140, 0, -9])
    assert_close(out, q, k, v, causal=True, **tame)
