"""Every family against the oracle, with q and k rotated by the kernel."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from tests.backends import assert_close, assert_verified, normal, qkv
from tests.specs import HALF, INTERLEAVED, ROTARY, TWO_LISTS


@pytest.mark.parametrize("name", ROTARY)
def test_variant(backend, name):
    assert_verified(backend.compile(**ROTARY[name]))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.wide] * (index % 3 != 2))
        for index, name in enumerate(ROTARY)
    ],
)
def test_keys_rotated_inline(backend, name):
    kernel = backend.compile(dict(k_rotation="inline"), **ROTARY[name])
    assert "rotate_keys" not in [launch["entry"] for launch in kernel.program.manifest["passes"]]
    assert_verified(kernel)


@pytest.mark.parametrize("shift", [131_071, 1_048_575, 2**27, -5_000_000])
def test_far_positions_are_as_exact_as_near_ones(backend, shift):
    q, k, v = qkv(2, 200, 16, dtype=backend.dtype)
    far = np.arange(200) + shift
    out = backend.attention(q, k, v, rope=HALF, q_positions=far, kv_positions=far)
    assert_close(out, q, k, v, rope=HALF)


def test_the_callers_arrays_are_not_changed(backend):
    host = qkv(2, 150, 16, dtype=backend.dtype)
    arrays = [ag.to_device(x, target=backend.target) for x in host]
    assert_close(backend.attention(*arrays, rope=HALF), *host, rope=HALF)
    np.testing.assert_array_equal([x.numpy() for x in arrays], host)


@pytest.mark.parametrize(
    ("q_last", "kv_last", "kv_len", "is_long"),
    [(299, 299, 40, False), (300, 0, 40, True), (0, 300, 40, True), (0, 300, 39, False)],
)
def test_one_position_switches_the_list_of_the_whole_call(
    backend, q_last, kv_last, kv_len, is_long
):
    q, k, v = qkv(2, 1, 40, 16, dtype=backend.dtype)
    positions = np.tile(np.arange(40), (2, 2, 1))
    positions[:, 1, -1] = q_last, kv_last
    options = dict(q_positions=positions[0], kv_positions=positions[1], kv_lens=[40, kv_len])
    on_device = {name: ag.to_device(x, target=backend.target) for name, x in options.items()}
    out = backend.attention(q, k, v, rope=replace(HALF, scaling=TWO_LISTS), **on_device)
    factors = TWO_LISTS.long_factors if is_long else TWO_LISTS.factors
    pinned = replace(TWO_LISTS, factors=factors, long_factors=None)
    assert_close(out, q, k, v, rope=replace(HALF, scaling=pinned), **options)


def test_packed_positions_restart_in_each_sequence(backend):
    q_ends, kv_ends = np.cumsum([0, 3, 0, 140, 9]), np.cumsum([0, 50, 7, 140, 200])
    q, (_, k, v) = normal(152, 2, 16, dtype=backend.dtype), qkv(400, 2, 16, dtype=backend.dtype)
    # Shifted frequencies would hide in a rotation of both, so the queries have their own positions.
    options, positions = dict(rope=INTERLEAVED, layout="bshd"), np.arange(152) * 3
    out = backend.attention(
        q, k, v, cu_seqlens_q=q_ends, cu_seqlens_kv=kv_ends, q_positions=positions, **options
    )
    for b in range(4):
        rows, keys = slice(*q_ends[b : b + 2]), slice(*kv_ends[b : b + 2])
        assert_close(out[rows], q[rows], k[keys], v[keys], q_positions=positions[rows], **options)


def test_device_positions_beyond_the_tables_are_clamped(backend):
    q, k, v = qkv(1, 3, 16, dtype=backend.dtype)
    options = dict(rope=HALF, rope_tables=HALF.tables(5, 16))
    wild = ag.to_device([2**31 - 1, -(2**31), 2], target=backend.target)
    out = backend.attention(q, k, v, q_positions=wild, kv_positions=wild, **options)
    assert_close(out, q, k, v, rope=HALF, q_positions=[4, 0, 2], kv_positions=[4, 0, 2])
