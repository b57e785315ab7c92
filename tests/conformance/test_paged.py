"""Every family against the oracle, over paged caches and the shapes of decoding."""

import numpy as np
import pytest

import attngen as ag
from tests.backends import assert_close, assert_sample, assert_verified, normal, qkv
from tests.specs import PAGED, PAGES


@pytest.mark.parametrize("name", PAGED)
def test_variant(backend, name):
    assert_verified(backend.compile(**PAGED[name]))


def test_pages_give_what_the_contiguous_cache_does(backend):
    q, (_, k, v) = normal(2, 2, 3, 16, dtype=backend.dtype), qkv(2, 2, 300, 16, dtype=backend.dtype)
    options = dict(causal=True, kv_lens=[300, 41])
    for size in (1, 5, 100, 300):
        # The last page comes first, and the second sequence's tail is garbage.
        table = np.arange(600 // size)[::-1].reshape(2, -1)
        pools = [x.reshape(2, 2, -1, size, 16).swapaxes(1, 2).copy() for x in (k, v)]
        for pool in pools:
            pool[1].swapaxes(1, 2)[np.arange(300).reshape(-1, size) >= 41] = np.nan
        pools = [pool.reshape(-1, 2, size, 16)[::-1] for pool in pools]
        assert_close(backend.attention(q, *pools, page_table=table, **options), q, k, v, **options)


def test_bad_pages_on_the_device_are_clamped(backend):
    q, k, v = qkv(3, 1, 4, 16, dtype=backend.dtype)
    wild = ag.to_device([[-1, 1], [2**31 - 1, 3], [-(2**31), 2]], target=backend.target)
    out = backend.attention(q, k, v, page_table=wild)
    assert_close(out, q, k, v, page_table=[[0, 1], [2, 2], [0, 2]])


@pytest.mark.parametrize("group", [1, 7, 16, 150])
def test_groups_and_speculative_queries(backend, group):
    if not backend.decodes:
        pytest.skip("prefill takes one head at a time")
    fields = dict(q_heads_per_kv=group, sinks=True, takes=(*PAGES, "q_lens", "lse"))
    kernel = backend.compile(**fields, causal=True, score_mod=ag.variants.alibi(2 * group))
    for q_len in (1, 2, 5, 16, 17):
        assert_sample(kernel, q_len=q_len, kv_len=200, seed=q_len)


def test_heads_of_a_group_with_different_masks(backend):
    def own_stretch(b, h, q_idx, kv_idx):
        return kv_idx // 300 == 2 * h

    kernel = backend.compile(q_heads_per_kv=3, mask_mod=own_stretch, takes=("lse",))
    assert_sample(kernel, q_len=2, kv_len=2500, fill="probe")


@pytest.mark.parametrize("window", [None, (700, 0)])
def test_very_different_lengths_in_one_batch(backend, window):
    kernel = backend.compile(q_heads_per_kv=4, window=window, takes=("kv_lens", "lse"))
    lens = np.array([9001, 0, 1, 64, 2049, *[65] * 295])
    q, (_, k, v) = (
        normal(300, 4, 1, 16, dtype=backend.dtype),
        qkv(1, 1, 9100, 16, dtype=backend.dtype),
    )
    # One page serves them all, which keeps so long a batch small.
    if backend.family != "wgmma":
        options = dict(kv_lens=lens, page_table=np.zeros((300, 1), int), window=window)
        out, lse = ag.attention_state(q, k, v, **options, **backend.placement())
        assert_close(out, q, k, v, lse=lse, **options)
    assert_sample(
        kernel, dict(kv_lens=[9001, 9100]), q_len=1, kv_len=9100, fill="probe", ragged=False
    )
