"""Every family against the oracle, over paged caches and the shapes of decoding."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.conformance.asserts import (
    assert_close,
    assert_refused,
    assert_reported,
    assert_sample,
    assert_that,
    assert_verified,
    normal,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.specs import PAGED, PAGES
from attngen.conformance.subject import Refused, Subject
from attngen.spec import variants
from attngen.spec.rope import Rope


@case(fields=PAGED)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    assert_verified(subject.compile(**fields))


@case()
def pages_give_what_the_contiguous_cache_does(subject: Subject) -> None:
    q, k, v = qkv(2, 2, 3, subject.head_dim, dtype=subject.dtype, keys=(2, 2, 300))
    options = dict(causal=True, kv_lens=[300, 41])
    for size in (1, 5, 100, 300):
        # The last page comes first, and the second sequence's tail is garbage.
        table = np.arange(600 // size)[::-1].reshape(2, -1)
        pools = [x.reshape(2, 2, -1, size, subject.head_dim).swapaxes(1, 2).copy() for x in (k, v)]
        for pool in pools:
            pool[1].swapaxes(1, 2)[np.arange(300).reshape(-1, size) >= 41] = np.nan
        pools = [pool.reshape(-1, 2, size, subject.head_dim)[::-1] for pool in pools]
        assert_close(subject.attention(q, *pools, page_table=table, **options), q, k, v, **options)


@case()
def bad_pages_on_the_device(subject: Subject) -> None:
    q, k, v = qkv(3, 1, 4, subject.head_dim, dtype=subject.dtype)
    wild = [[-1, 1], [2**31 - 1, 3], [-(2**31), 2]]
    with assert_refused(r"page_table\[0, 0\] must be a page from 0 to 2; found -1"):
        subject.attention(q, k, v, page_table=subject.to_device(wild))
    with assert_reported(subject, "a page outside the pool"):
        out = subject.attention(q, k, v, page_table=subject.unseen(wild))
        assert_close(out, q, k, v, page_table=[[0, 1], [2, 2], [0, 2]])
    # A fault is raised once.
    right = np.array([[0, 1], [2, 2], [0, 2]])
    assert_close(subject.attention(q, k, v, page_table=right), q, k, v, page_table=right)


@case(
    hiding={
        "window": dict(window=(400, 0)),
        "function": dict(mask_mod=variants.sink_window(sink_tokens=0, left=400), q_offset="end"),
        "mask": dict(mask=np.arange(900) >= 497),
    }
)
def only_pages_in_use_must_exist(subject: Subject, hiding: dict[str, Any]) -> None:
    """The three queries see the keys from 497 on, which start in page 165."""
    q, k, v = qkv(1, 4, 3, subject.head_dim, dtype=subject.dtype, keys=(301, 2, 3))
    k[0] = v[0] = np.nan
    table = 1 + np.arange(300)[None]
    freed = np.where(table <= 165, -1, table)
    for place in (subject.to_device, subject.unseen):
        out = subject.attention(q, k, v, page_table=place(freed), **hiding)
        assert_close(out, q, k, v, page_table=table, **hiding)
    for entry in (165, 299):
        wrong = np.where(table == entry + 1, 301, freed)
        with assert_refused(rf"page_table\[0, {entry}\]"):
            subject.attention(q, k, v, page_table=subject.to_device(wrong), **hiding)
        with assert_reported(subject, "a page outside the pool"):
            subject.attention(q, k, v, page_table=subject.unseen(wrong), **hiding)


@case(group=[1, 7, 16, 150])
def groups_and_speculative_queries(subject: Subject, group: int) -> None:
    if not (subject.decodes or subject.name.endswith("scheduled")):
        raise Refused  # They take one head at a time.
    fields = dict(q_heads_per_kv=group, sinks=True, takes=(*PAGES, "q_lens", "lse"))
    kernel = subject.compile(**fields, causal=True, score_mod=variants.alibi(2 * group))
    for q_len in (1, 2, 5, 16, 17):
        assert_sample(kernel, q_len=q_len, kv_len=200, seed=q_len)


@case()
def heads_of_a_group_with_different_masks(subject: Subject) -> None:
    def own_stretch(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return kv_idx // 300 == 2 * h

    kernel = subject.compile(q_heads_per_kv=3, mask_mod=own_stretch, takes=("lse",))
    assert_sample(kernel, q_len=2, kv_len=2500, fill="probe")


@case(window=[None, (700, 0)])
def very_different_lengths_in_one_batch(subject: Subject, window: tuple[int, int] | None) -> None:
    kernel = subject.compile(q_heads_per_kv=4, window=window, takes=("kv_lens", "lse"))
    lens = np.array([9001, 0, 1, 64, 2049, *[65] * 295])
    q, k, v = qkv(300, 4, 1, subject.head_dim, dtype=subject.dtype, keys=(1, 1, 9100))
    # One page serves them all, which keeps so long a batch small.
    if subject.takes(replace(kernel.spec, takes=PAGES)):
        options = dict(kv_lens=lens, page_table=np.zeros((300, 1), int), window=window)
        out, lse = subject.attention_state(q, k, v, **options)
        assert_close(out, q, k, v, lse=lse, **options)
    assert_sample(
        kernel, dict(kv_lens=[9001, 9100]), q_len=1, kv_len=9100, fill="probe", ragged=False
    )


@case(group=[1, 4])
def many_short_sequences(subject: Subject, group: int) -> None:
    """Each block of a persistent grid gets a run of them, with a few longer turns in between."""
    rng, count = np.random.default_rng(0), 30 if subject.is_software else 900
    q_lens = rng.choice([0, 1, 1, 1, 1, 3, 20, 70], count)
    kv_lens = rng.choice([0, 5, 70, 128, 129, 300], count)
    q = normal(q_lens.sum(), 2 * group, subject.head_dim, dtype=subject.dtype)
    _, k, v = qkv(50, 16, 2, subject.head_dim, dtype=subject.dtype)
    options: dict[str, Any] = dict(layout="bshd", causal=True, kv_lens=kv_lens)
    options |= dict(cu_seqlens_q=np.cumsum([0, *q_lens]))
    options |= dict(page_table=rng.integers(0, 50, (count, 19)))
    out = subject.attention(q, k, v, **options)
    assert_close(out, q, k, v, **options)
    again = {subject.attention(q, k, v, **options).tobytes() for _ in range(count // 30)}
    assert_that(again == {out.tobytes()}, "a later call gave other bits")


@case(
    mix={
        "causal": (1, dict(causal=True)),
        "sinks": (4, dict(causal=True, sinks=np.arange(8.0), rope=Rope(style="half", rotate="q"))),
        "rotated keys": (4, dict(causal=True, rope=Rope(style="half"))),
        "window": (3, dict(window=(1100, 0), score_mod=variants.alibi(6))),
        "gaps": (10, dict(mask_mod=variants.sink_window(sink_tokens=3, left=1200), q_offset="end")),
    }
)
def chunks_among_decodes(subject: Subject, mix: tuple[int, dict[str, Any]]) -> None:
    """Few heads leave a device so idle that long sequences are split."""
    group, options = mix
    q_lens, kv_lens = [1, 133, 0, 5, 40, 17, *[1] * 30], [2400, 1500, 9, 5, 1333, 0, *range(30)]
    table = np.random.default_rng(0).integers(1, 30, (len(q_lens), 200))
    q = normal(sum(q_lens) + 3, 2 * group, subject.head_dim, dtype=subject.dtype)
    _, k, v = qkv(30, 12, 2, subject.head_dim, dtype=subject.dtype)
    k[0] = v[0] = np.nan
    table[np.arange(200) * 12 >= np.array(kv_lens)[:, None]] = 0
    if "mask_mod" in options:
        table[0, 1:99] = 0
    options = options | dict(layout="bshd", cu_seqlens_q=np.cumsum([0, *q_lens]))
    options |= dict(page_table=table, kv_lens=kv_lens)
    out, lse = subject.attention_state(q, k, v, **options)
    assert_close(out, q, k, v, lse=lse, **options)
    again = subject.attention_state(q, k, v, **options).out
    assert_that(out.tobytes() == again.tobytes(), "a second call gave other bits")
