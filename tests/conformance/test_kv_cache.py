"""append_kv, merge_states and whole decoding loops, on both targets."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from attngen import oracle
from tests.backends import assert_close, normal, qkv
from tests.specs import HALF, INTERLEAVED, TWO_LISTS


def resident(target, *arrays):
    return [ag.to_device(x, target=target) for x in arrays]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("page_size", [None, 1, 16])
def test_stepwise_decode_equals_prefill(target, page_size, dtype):
    q, (_, k, v) = normal(2, 80, 4, 32, dtype=dtype), qkv(2, 80, 2, 32, dtype=dtype)
    options = dict(layout="bshd", window=(70, 0))
    pool, pages = np.full_like(k, np.nan), {}
    if page_size:
        pool = pool.reshape(-1, page_size, 2, 32)
        table = np.random.default_rng(0).permutation(len(pool)).reshape(2, -1)
        pages["page_table"] = ag.to_device(table, target=target)
    *caches, lens = resident(target, pool, pool, [0, 0])
    outs, held = [], 0
    for count in (40, 1, 1, 16, 3, 17, 1, 1):
        new = resident(target, *(x[:, held : held + count] for x in (q, k, v)))
        ag.append_kv(*caches, *new[1:], kv_lens=lens, rope=HALF, layout="bshd", **pages)
        lens.assign(held := held + count)
        rope = replace(HALF, rotate="q")
        outs.append(
            ag.attention(new[0], *caches, kv_lens=lens, rope=rope, **pages, **options).numpy()
        )
    assert_close(np.concatenate(outs, 1), q, k, v, rope=HALF, **options)


@pytest.mark.parametrize(
    ("dtype", "dims", "rope"),
    [
        ("float32", (8, 12), None),
        ("float16", (64, 64), replace(INTERLEAVED, dim=32, dim_offset=32)),
        ("float16", (3, 5), None),
        ("bfloat16", (11, 6), replace(HALF, dim=6, dim_offset=2)),
    ],
)
def test_append_writes_its_slots_and_no_others(target, dtype, dims, rope):
    caches = [normal(3, 2, 9, dim, dtype=dtype) for dim in dims]
    new = [normal(3, 2, 4, dim, dtype=dtype) for dim in dims]
    wanted, turned = [x.astype(float) for x in caches], new[0].astype(float)
    held, counts = [5, 0, 9], [4, 1, 0]
    for b in range(3):
        if rope:
            angles = np.outer(held[b] + np.arange(4), rope.inv_freq(dims[0]))
            turned[b] = oracle.rotated(rope, turned[b], np.exp(1j * angles))
        for cache, rows in zip(wanted, (turned, new[1]), strict=True):
            cache[b, :, held[b] : held[b] + counts[b]] = rows[b, :, : counts[b]]
    ag.append_kv(*caches, *new, kv_lens=held, q_lens=counts, rope=rope, target=target)
    np.testing.assert_allclose(
        caches[0].astype(float), wanted[0], 2**-8 * bool(rope), 1e-5 * bool(rope)
    )
    np.testing.assert_array_equal(caches[1].astype(float), wanted[1])


def test_packed_append_and_chunked_prefill(target):
    lengths, chunk = np.array([70, 3, 45]), np.array([40, 0, 2])
    q, k, v = qkv(3, 70, 2, 16, dtype="float16")
    caches = resident(target, *[np.full((30, 7, 2, 16), np.nan, np.float16)] * 2)
    table, positions = np.arange(30).reshape(10, 3).T, np.arange(70) * 2
    shared = dict(page_table=table, layout="bshd", rope_tables=HALF.tables(140, 16))
    for first, end in ((0 * chunk, chunk), (chunk, lengths)):
        spans = [slice(*ends) for ends in zip(first, end, strict=True)]
        new = [np.concatenate([x[b, span] for b, span in enumerate(spans)]) for x in (q, k, v)]
        step = dict(
            shared, cu_seqlens_q=np.cumsum([0, *(end - first)]), rope=replace(HALF, rotate="q")
        )
        step["q_positions"] = np.concatenate([positions[span] for span in spans])
        ag.append_kv(*caches, *new[1:], kv_lens=first, **step)
        out = ag.attention(new[0], *caches, kv_lens=end, causal=True, **step).numpy()
        for b, part in enumerate(np.split(out, step["cu_seqlens_q"][1:-1])):
            options = dict(q_positions=positions[spans[b]], kv_positions=positions[: end[b]])
            whole = (q[b, spans[b]], k[b, : end[b]], v[b, : end[b]])
            assert_close(part, *whole, layout="bshd", causal=True, rope=HALF, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(kv_lens=[0, 3]), "2 more exceed the cache's capacity of 4. Nothing was written"),
        (dict(kv_lens=[-1, 0]), r"kv_lens\[0\] must be from 0 to 4"),
        (dict(page_table=[[0], [2]]), r"page_table\[1, 0\] must be a page from 0 to 1"),
        (dict(page_table=[[1], [1]], kv_lens=[0, 1]), "one slot of page 1"),
        (dict(rope=replace(HALF, scaling=TWO_LISTS)), "Pin one"),
        (dict(rope=HALF, rope_tables=HALF.tables(3, 16)), "rope_tables cover 0 to 2"),
        (dict(layout="bshd"), "must agree in all but their length"),
    ],
)
def test_a_refused_append_leaves_the_cache_unchanged(target, changes, message):
    caches, new = (
        resident(target, *np.ones((2, 2, 1, 4, 16))),
        np.zeros((2, 2, 1, 2, 16), np.float32),
    )
    with pytest.raises(ag.InputError, match=message):
        ag.append_kv(*caches, *new, **{"kv_lens": [0, 2]} | changes)
    np.testing.assert_array_equal(caches, 1)


def test_tokens_with_no_valid_slot_are_dropped(target):
    lens = [3, 2**31 - 1, -1, 0, 0, 1]
    table = [[0, 1], [2, 2], [2, 2], [-1, 2], [2**31 - 1, 2], [3, 4]]
    *caches, lens, table = resident(target, *np.zeros((2, 4, 1, 2, 8)), lens, table)
    ag.append_kv(*caches, *np.ones((2, 6, 1, 2, 8), np.float32), kv_lens=lens, page_table=table)
    for cache in caches:
        np.testing.assert_array_equal(cache.numpy().mean((1, 3)), [[0, 0], [0, 1], [0, 0], [0, 1]])


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 16), ("float16", 3), ("bfloat16", 16)])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_merged_parts_equal_the_whole(target, layout, dtype, dim):
    q, (_, k, v) = normal(3, 3, 3, dim, dtype=dtype), qkv(3, 3, 90, dim, dtype=dtype)
    lens, sinks = np.array([90, 25, 0]), np.array([1.0, -np.inf, -2])

    def stored(x):
        return x if layout == "bhsd" else x.swapaxes(1, 2)

    def part(first, end, **options):
        arrays = resident(target, q, *(stored(x[:, :, first:end]) for x in (k, v)))
        kv_lens = np.clip(lens - first, 0, end - first)
        return ag.attention_state(*arrays, layout=layout, kv_lens=kv_lens, **options)

    parts = [part(0, 0), part(30, 90), part(0, 1, sinks=sinks), part(1, 30)]
    out, lse = ag.merge_states(parts)
    assert isinstance(out, ag.DeviceArray)
    options = dict(layout=layout, kv_lens=lens, sinks=sinks)
    assert_close(out, q, stored(k), stored(v), lse=lse.numpy(), tight=False, **options)


def test_merging_plain_pairs(target):
    outs = np.float32([np.nan, 1, 5])[:, None, None, None] * np.ones((1, 2, 1), np.float32)
    lses = [np.full((2, 1), x) for x in (-np.inf, 1000.0, 1000 + np.log(3))]
    out, lse = ag.merge_states(zip(outs, lses, strict=True), target=target)
    np.testing.assert_allclose([out[0, :, 0], lse[:, 0]], [[4, 4], [1000 + np.log(4)] * 2], 1e-4)
    out, lse = ag.merge_states([(outs[0], lses[0])] * 2, target=target)
    assert (out == 0).all()
    assert np.isneginf(lse).all()
    with pytest.raises(ag.InputError, match="either layout could have"):
        ag.merge_states([(np.ones((2, 2, 4), np.float32), np.ones((2, 2)))] * 2)
