"""append_kv, merge_states and whole decoding loops, on both targets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from attngen.api.append import append_kv
from attngen.api.merge import merge_states
from attngen.base.arrays import Array, DeviceArray
from attngen.conformance.asserts import (
    assert_close,
    assert_refused,
    assert_reported,
    assert_that,
    normal,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.specs import HALF, INTERLEAVED, TWO_LISTS
from attngen.conformance.subject import Subject
from attngen.oracle import attention as oracle
from attngen.spec.rope import Rope


def resident(subject: Subject, *arrays: Any) -> list[DeviceArray]:
    return [subject.to_device(x) for x in arrays]


@case(per_family=False, dtype=["float32", "bfloat16"], page_size=[None, 1, 16])
def stepwise_decode_equals_prefill(subject: Subject, page_size: int | None, dtype: str) -> None:
    q, k, v = qkv(2, 80, 4, 32, dtype=dtype, keys=(2, 80, 2))
    options = dict(layout="bshd", window=(70, 0))
    pool, pages = np.full_like(k, np.nan), dict[str, Any]()
    if page_size:
        pool = pool.reshape(-1, page_size, 2, 32)
        table = np.random.default_rng(0).permutation(len(pool)).reshape(2, -1)
        pages["page_table"] = subject.to_device(table)
    *caches, lens = resident(subject, pool, pool, [0, 0])
    outs, held = [], 0
    for count in (40, 1, 1, 16, 3, 17, 1, 1):
        new = resident(subject, *(x[:, held : held + count] for x in (q, k, v)))
        append_kv(*caches, *new[1:], kv_lens=lens, rope=HALF, layout="bshd", **pages)
        lens.assign(held := held + count)
        rope = replace(HALF, rotate="q")
        outs.append(
            subject.attention(new[0], *caches, kv_lens=lens, rope=rope, **pages, **options).numpy()
        )
    assert_close(np.concatenate(outs, 1), q, k, v, rope=HALF, **options)


@case(
    per_family=False,
    kind={
        "plain": ("float32", (8, 12), None),
        "rotated": ("float16", (64, 64), replace(INTERLEAVED, dim=32, dim_offset=32)),
        "odd": ("float16", (3, 5), None),
        "odd and rotated": ("bfloat16", (11, 6), replace(HALF, dim=6, dim_offset=2)),
    },
)
def append_writes_its_slots_and_no_others(
    subject: Subject, kind: tuple[str, tuple[int, int], Rope | None]
) -> None:
    dtype, dims, rope = kind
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
    append_kv(*caches, *new, kv_lens=held, q_lens=counts, rope=rope, target=subject.target)
    np.testing.assert_allclose(
        caches[0].astype(float), wanted[0], 2**-8 * bool(rope), 1e-5 * bool(rope)
    )
    np.testing.assert_array_equal(caches[1].astype(float), wanted[1])


@case(per_family=False)
def packed_append_and_chunked_prefill(subject: Subject) -> None:
    lengths, chunk = np.array([70, 3, 45]), np.array([40, 0, 2])
    q, k, v = qkv(3, 70, 2, 16, dtype="float16")
    caches = resident(subject, *[np.full((30, 7, 2, 16), np.nan, np.float16)] * 2)
    table, positions = np.arange(30).reshape(10, 3).T, np.arange(70) * 2
    shared = dict(page_table=table, layout="bshd", rope_tables=HALF.tables(140, 16))
    for first, end in ((0 * chunk, chunk), (chunk, lengths)):
        spans = [slice(*ends) for ends in zip(first, end, strict=True)]
        new = [np.concatenate([x[b, span] for b, span in enumerate(spans)]) for x in (q, k, v)]
        step: dict[str, Any] = dict(
            shared, cu_seqlens_q=np.cumsum([0, *(end - first)]), rope=replace(HALF, rotate="q")
        )
        step["q_positions"] = np.concatenate([positions[span] for span in spans])
        append_kv(*caches, *new[1:], kv_lens=first, **step)
        out = subject.attention(new[0], *caches, kv_lens=end, causal=True, **step).numpy()
        for b, part in enumerate(np.split(out, step["cu_seqlens_q"][1:-1])):
            options = dict(q_positions=positions[spans[b]], kv_positions=positions[: end[b]])
            whole = (q[b, spans[b]], k[b, : end[b]], v[b, : end[b]])
            assert_close(part, *whole, layout="bshd", causal=True, rope=HALF, **options)


@case(per_family=False)
def a_refused_append_leaves_the_cache_unchanged(subject: Subject) -> None:
    refusals: dict[str, dict[str, Any]] = {
        "2 more exceed the cache's capacity of 4. Nothing was written": dict(kv_lens=[0, 3]),
        r"kv_lens\[0\] must be from 0 to 4": dict(kv_lens=[-1, 0]),
        r"page_table\[1, 0\] must be a page from 0 to 1": dict(page_table=[[0], [2]]),
        "one slot of page 1": dict(page_table=[[1], [1]], kv_lens=[0, 1]),
        "Pin one": dict(rope=replace(HALF, scaling=TWO_LISTS)),
        "rope_tables cover 0 to 2": dict(rope=HALF, rope_tables=HALF.tables(3, 16)),
        "must agree in all but their length": dict(layout="bshd"),
    }
    caches = resident(subject, *np.ones((2, 2, 1, 4, 16)))
    new = np.zeros((2, 2, 1, 2, 16), np.float32)
    for message, changes in refusals.items():
        with assert_refused(message):
            options: dict[str, Any] = {"kv_lens": [0, 2]} | changes
            append_kv(*caches, *new, **options)
        np.testing.assert_array_equal(caches, 1)


@case(per_family=False)
def tokens_with_no_valid_slot_go_nowhere(subject: Subject) -> None:
    held = [3, 2**31 - 1, -1, 0, 0, 1]
    pages = [[0, 1], [2, 2], [2, 2], [-1, 2], [2**31 - 1, 2], [3, 4]]
    caches, new = (
        resident(subject, *np.zeros((2, 4, 1, 2, 8))),
        np.ones((2, 6, 1, 2, 8), np.float32),
    )
    with assert_reported(subject, "earlier call"):
        append_kv(*caches, *new, kv_lens=subject.unseen(held), page_table=subject.unseen(pages))
        caches[0].numpy()
    for cache in caches:
        np.testing.assert_array_equal(cache.numpy().mean((1, 3)), [[0, 0], [0, 1], [0, 0], [0, 1]])


@case(per_family=False)
def a_lost_token_is_an_error(subject: Subject) -> None:
    keys, values, k, v = resident(subject, *np.zeros((2, 2, 1, 4, 8)), *np.ones((2, 2, 1, 1, 8)))
    lens, table = resident(subject, [0, 0], [[1], [-1]])
    append = partial(append_kv, keys, values, k, v, kv_lens=lens, page_table=table)
    for step in range(4):
        append()
        lens.assign(step + 1)
    np.testing.assert_array_equal(keys.numpy().mean((1, 2, 3)), [0, 1])
    with assert_refused("capacity of 4. Nothing was written"):
        append()
    lens.assign(0)
    table.assign([[2], [0]])
    with assert_refused(r"page_table\[0, 0\] must be a page from 0 to 1; found 2"):
        append()
    for message, held, page in (("no room", 4, 1), ("outside the pool", 0, 2)):
        with assert_reported(subject, message):
            append(kv_lens=subject.unseen([held, 0]), page_table=subject.unseen([[page], [-1]]))
            keys.numpy()


@case(
    per_family=False,
    rows=[("float32", 16), ("float16", 3), ("bfloat16", 16)],
    layout=["bhsd", "bshd"],
)
def merged_parts_equal_the_whole(subject: Subject, layout: str, rows: tuple[str, int]) -> None:
    dtype, dim = rows
    q, k, v = qkv(3, 3, 3, dim, dtype=dtype, keys=(3, 3, 90))
    lens, sinks = np.array([90, 25, 0]), np.array([1.0, -np.inf, -2])

    def stored(x: Array) -> Array:
        return x if layout == "bhsd" else x.swapaxes(1, 2)

    def part(first: int, end: int, **options: Any) -> Any:
        arrays = resident(subject, q, *(stored(x[:, :, first:end]) for x in (k, v)))
        kv_lens = np.clip(lens - first, 0, end - first)
        return subject.attention_state(*arrays, layout=layout, kv_lens=kv_lens, **options)

    parts = [part(0, 0), part(30, 90), part(0, 1, sinks=sinks), part(1, 30)]
    out, lse = merge_states(parts)
    assert_that(isinstance(out, DeviceArray), "the merged output left the device")
    options = dict(layout=layout, kv_lens=lens, sinks=sinks)
    assert_close(out, q, stored(k), stored(v), lse=lse.numpy(), tight=False, **options)


@case(per_family=False)
def merging_plain_pairs(subject: Subject) -> None:
    outs = np.array([np.nan, 1, 5], np.float32)[:, None, None, None] * np.ones(
        (1, 2, 1), np.float32
    )
    lses = [np.full((2, 1), x) for x in (-np.inf, 1000.0, 1000 + np.log(3))]
    out, lse = merge_states(zip(outs, lses, strict=True), target=subject.target)
    np.testing.assert_allclose([out[0, :, 0], lse[:, 0]], [[4, 4], [1000 + np.log(4)] * 2], 1e-4)
    out, lse = merge_states([(outs[0], lses[0])] * 2, target=subject.target)
    np.testing.assert_array_equal(out, 0)
    np.testing.assert_array_equal(lse, -np.inf)
    with assert_refused("either layout could have"):
        merge_states([(np.ones((2, 2, 4), np.float32), np.ones((2, 2)))] * 2)


@case(per_family=False)
def merging_does_not_hide_a_nan(subject: Subject) -> None:
    ones = np.ones((1, 2, 1), np.float32)
    sound, spoilt = ((ones, np.full((2, 1), lse)) for lse in (0.0, np.nan))
    for parts in ([sound, spoilt], [spoilt, sound]):
        for result in merge_states(parts, target=subject.target):
            np.testing.assert_array_equal(result, np.nan)
