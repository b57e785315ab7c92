"""Untuned CUDA calls whose rows are too few, or too uneven in number, to fill the device."""

import numpy as np
import pytest

import attngen as ag
from attngen import variants
from attngen.runtime import open_device
from tests.support.backends import assert_close, normal, qkv, require

KEYS = 4500
OPTIONS = {
    "plain": {},
    "causal": dict(causal=True),
    "causal from the start": dict(causal=True, q_offset=0),
    "lengths": dict(causal=True, kv_lens=np.array([KEYS - 700]), q_lens=np.array([33])),
    "no keys": dict(kv_lens=np.array([0])),
    "bias": dict(bias=normal(1, 1, 45, KEYS, dtype="float16")),
    "rope": dict(causal=True, rope=ag.Rope(style="half")),
    "functions": dict(softcap=20, score_mod=variants.alibi(7), q_offset="end"),
    "dropout": dict(dropout=0.2, seed=3),
}


@pytest.fixture
def multiprocessors():
    require("cuda")
    return open_device("cuda").values["multiprocessors"]


@pytest.mark.usefixtures("multiprocessors")
@pytest.mark.parametrize(("dim", "kv_heads"), [(40, 7), (64, 1), (128, 1), (256, 7)])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_chunk_on_many_keys(name, dim, kv_heads):
    arrays = qkv(1, 7, 45, dim, dtype="float16", keys=(1, kv_heads, KEYS))
    state = ag.attention_state(*arrays, target="cuda", **OPTIONS[name])
    assert_close(state.out, *arrays, lse=state.lse, **OPTIONS[name])


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize("share", [0.3, 0.55, 1.1])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_decode_step_of_uneven_streams(multiprocessors, dim, share, has_lengths):
    batch = int(share * multiprocessors)
    arrays = qkv(batch, 2, 1, dim, dtype="float16", keys=(batch, 1, 3200))
    # Some are long enough to be split in three, and the others are not.
    options = {"kv_lens": 3200 - np.arange(batch) * 37 % 300} if has_lengths else {}
    assert_close(ag.attention(*arrays, target="cuda", **options), *arrays, **options)


@pytest.mark.parametrize("family", ["wgmma_scheduled", "mma_scheduled"])
@pytest.mark.parametrize(("share", "is_packed"), [(0.21, False), (0.37, True)])
def test_a_schedule_of_tiles_that_are_all_alike(multiprocessors, share, family, is_packed):
    require("cuda", ["wgmma"] * family.startswith("wgmma"))
    batch = int(share * multiprocessors)
    arrays = qkv(batch, 1, 20, 64, dtype="float16", keys=(batch, 1, 9000))
    options = dict(causal=True)
    if is_packed:
        arrays = [x.reshape(-1, 1, 64) for x in arrays]
        starts = np.arange(batch + 1)
        options |= dict(layout="bshd", cu_seqlens_q=20 * starts, cu_seqlens_kv=9000 * starts)
    out = ag.attention(*arrays, target="cuda", schedule=ag.Schedule(family=family), **options)
    assert_close(out, *arrays, **options)
