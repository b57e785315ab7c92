"""A million keys, 131,072 queries, and offsets past 32 bits, against the oracle on sampled rows.

Each runs at full size on a large GPU, and as a rehearsal with lengths and limits scaled down.
"""

import math
import os
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pytest

import attngen as ag
from attngen.api.attending import describe
from attngen.oracle.tolerance import expect
from attngen.runtime import open_device
from tests.support.backends import assert_close, qkv, require
from tests.support.small_devices import is_cpu, small_device, use

GROUP = 4


@dataclass(frozen=True)
class Size:
    shrink: int
    kv_heads: int
    dim: int

    @property
    def byte_shrink(self):
        return self.shrink * (8 * 128) // (self.kv_heads * self.dim)


FULL, REHEARSAL = Size(1, 8, 128), Size(2**9, 2, 16)
sizes = pytest.mark.parametrize(
    "size", [REHEARSAL, pytest.param(FULL, marks=pytest.mark.wide)], ids=["rehearsal", "full"]
)


def device_for(monkeypatch, size, target, binding=None, buffer=None):
    """`binding` and `buffer` are WebGPU's limits at full size. None leaves the adapter's own."""
    require(target)
    device = open_device(target)
    if size is FULL and is_cpu(device):
        pytest.skip("needs a GPU")
    if size is FULL and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 48 * 2**30:
        pytest.skip("needs 48 GiB on the host")
    if target == "cuda" or (size is FULL and binding is None):
        return device
    binding = (binding or 2**31) // size.byte_shrink
    buffer = buffer // size.byte_shrink if buffer else device.largest_buffer
    return use(monkeypatch, small_device(binding, buffer, 2**40 // size.byte_shrink // size.shrink))


def noise(*shape, seed, spread=1):
    """A short run of random numbers, repeated. Its length is prime, so no two rows are alike."""
    run = spread * np.random.default_rng(seed).standard_normal(4_194_301, np.float32)
    return np.resize(run.astype(np.float16), shape)


@lru_cache(maxsize=1)
def problem(size, q_len, kv_len, rope):
    """Arrays as "bhsd", and the oracle's results for rows of the first and last KV head."""
    # Sharp scores leave each row to a few keys, so that no stretch of them can go missing unseen.
    q = noise(1, GROUP * size.kv_heads, q_len, size.dim, seed=0, spread=3)
    k, v = (noise(1, size.kv_heads, kv_len, size.dim, seed=seed) for seed in (1, 2))
    v[..., 0] = 1
    spots = []
    # The oracle takes a quarter of a minute for a head of a million keys.
    for kv_head in [0] * (kv_len < 2**20) + [size.kv_heads - 1]:
        for row in sorted({0, max(q_len // 2 - 2, 0), max(q_len - 4, 0)}):
            place = np.s_[:, GROUP * kv_head : GROUP * (kv_head + 1), row : row + 4]
            seen = np.s_[:, kv_head : kv_head + 1, : kv_len - q_len + row + 4]
            described = describe(q[place], k[seen], v[seen], dict(causal=True, rope=rope))
            spots.append((place, expect(*described, tight=True)))
    return (q, k, v), spots


def assert_sampled_rows(size, target, layout, q_len, kv_len, rope=None):
    arrays, spots = problem(size, q_len, kv_len, rope)
    order = (0, 1, 2, 3) if layout == "bhsd" else (0, 2, 1, 3)
    out, lse = ag.attention_state(
        *(x.transpose(order) for x in arrays),
        layout=layout,
        causal=True,
        rope=rope,
        kv_lens=[kv_len],
        target=target,
    )
    out = out.transpose(order)
    for place, expected in spots:
        assert expected.share_used(out[place], lse[place]) <= 1, place
    # Every row's weights add up to 1.
    np.testing.assert_allclose(out[..., 0], 1, rtol=2**-9)


@pytest.mark.parametrize(
    ("target", "layout", "limits"),
    [
        ("cuda", "bhsd", ()),
        ("cuda", "bshd", ()),
        ("wgsl", "bhsd", ()),
        ("wgsl", "bshd", ()),
        ("wgsl", "bhsd", (2**27, 2**28)),
    ],
    ids=lambda x: x if isinstance(x, str) else "default limits" if x else "own limits",
)
@sizes
def test_a_million_token_decode(monkeypatch, size, target, layout, limits):
    device_for(monkeypatch, size, target, *limits)
    assert_sampled_rows(size, target, layout, 1, 2**20 // size.shrink)


@pytest.mark.parametrize(
    ("target", "layout", "limits"),
    [("cuda", "bshd", ()), ("wgsl", "bhsd", ()), ("wgsl", "bshd", (2**27,))],
    ids=lambda x: x if isinstance(x, str) else "default binding" if x else "own limits",
)
@pytest.mark.wide
@sizes
def test_a_prefill_of_131072_tokens(monkeypatch, size, target, layout, limits):
    device_for(monkeypatch, size, target, *limits)
    length = 2**17 // size.shrink
    assert_sampled_rows(size, target, layout, length, length, ag.Rope(style="half", base=5e5))


@pytest.mark.wide
@sizes
def test_a_batch_stride_of_2_to_the_30(monkeypatch, size, target):
    """Tokens are appended at the far end of five such caches, and attended to there."""
    problem.cache_clear()
    device = device_for(monkeypatch, size, target)
    capacity, count = 2**20 // size.shrink, 40
    shape = (5, size.kv_heads, capacity, size.dim)
    if target == "wgsl" and 2 * math.prod(shape) > device.largest_buffer:
        with pytest.raises(ag.UnsupportedError, match="that a buffer on"):
            ag.to_device(np.broadcast_to(np.float16(0), shape), target=target)
        return
    caches = [ag.DeviceArray(device.memory("ours").zeros(shape, "float16"), device) for _ in "kv"]
    q, k, v = qkv(5, size.kv_heads, count, size.dim, dtype="float16")
    ag.append_kv(*caches, k, v, kv_lens=[capacity - count] * 5)
    for rows, window in ((q[:, :, -1:], (count - 1, 0)), (q[:, :, 10:], (10, 0))):
        out = ag.attention(rows, *caches, window=window)
        assert_close(out, rows, k, v, window=window)


@pytest.mark.wide
@pytest.mark.parametrize("axis", ["batch", "heads"])
@sizes
def test_every_pass_on_a_grid_beyond_one_axis(monkeypatch, size, target, axis):
    """At full size, each of these launches has more than 65,535 blocks."""
    device_for(monkeypatch, size, target)
    many = 65_537 if size is FULL else 12
    shape = (many, 1) if axis == "batch" else (1, many)
    q, k, v = (noise(*shape, 17, 32, seed=seed) for seed in range(3))
    caches = [np.zeros_like(k), np.zeros_like(v)]
    ag.append_kv(*caches, k, v, kv_lens=[0] * shape[0], target=target)
    np.testing.assert_array_equal(
        np.array(caches).view(np.uint16), np.array([k, v]).view(np.uint16)
    )

    def striped(b, h, q_idx, kv_idx, *, stripes):
        return stripes[(b + h + kv_idx) % 5]

    stripes = np.array([True, False, True, True, False])
    options = dict(rope=ag.Rope(style="half"), mask_mod=striped, inputs={"stripes": stripes})
    state = ag.attention_state(q, k, v, target=target, **options)
    twice = ag.merge_states([state, state], target=target)
    np.testing.assert_array_equal(twice.out, state.out)
    np.testing.assert_allclose(twice.lse, state.lse + math.log(2), atol=1e-5)
    # These start at multiples of 5, and so see the stripes as they would alone.
    for first in (0, many - 7):
        place = tuple(slice(first, first + 7) if count > 1 else slice(None) for count in shape)
        assert_close(
            state.out[place], q[place], k[place], v[place], lse=state.lse[place], **options
        )
