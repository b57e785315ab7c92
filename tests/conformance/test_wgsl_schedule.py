"""What the first pass of a packed or padded WGSL call makes of its lengths."""

from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.programs.attention import build_program
from attngen.program.formula import evaluate
from tests.support.backends import assert_close, normal, require_subject

PAGE, GROUP, KV_HEADS = 16, 3, 2
JOB = ("rows", "q_len", "keys", "splits", "first_row", "items", "merged", "partials")
FAMILIES = ["subgroup", pytest.param("tiled", marks=pytest.mark.wide)]
on_both_forms = pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])


def scheduled(family, rows, kv_lens, padding=0, padded=False, **options):
    """Checks a call's results, and that its schedule stays within the manifest's sizes.

    Gives how many tiles are listed, or in a padded call are left unstreamed, and the streamed jobs.
    """
    subject = require_subject(f"wgsl-{family}")
    table = np.random.default_rng(0).integers(0, 40, (len(rows), -(-max(kv_lens) // PAGE)))
    leading = (len(rows), max(rows) + padding) if padded else (sum(rows) + padding,)
    q, (k, v) = normal(*leading, KV_HEADS * GROUP, 8), normal(2, 40, PAGE, KV_HEADS, 8)
    arrays = dict(q_lens=rows) if padded else dict(cu_seqlens_q=np.cumsum([0, *rows]))
    arrays |= dict(kv_lens=kv_lens, page_table=table)
    fields = dict(layout="bshd", causal=True)
    takes = (*arrays, *options, "lse")
    spec = ag.Spec(head_dim=8, q_heads_per_kv=GROUP, takes=takes, **fields)
    placement = subject.placement(tile_q=64)
    out, lse = ag.attention_state(q, k, v, **fields, **arrays, **options, **placement)
    assert_close(out, q, k, v, lse=lse, **fields, **arrays, **options)

    program = build_program(spec, subject.offered(subject.arch), placement["schedule"])
    sizes = dict(batch=len(rows), heads=q.shape[-2], q_len=q.shape[-3], kv_len=table[0].size * PAGE)
    for name, formula in program.manifest["derived"].items():
        sizes[name] = evaluate(formula, sizes)
    device, slots = subject.device, sizes["q_tiles"]
    shapes = {x["name"]: x["shape"] for x in program.manifest["arrays"]}
    shapes = {x: tuple(evaluate(size, sizes) for size in shapes[x]) for x in ("tiles", "jobs")}
    tiles, jobs = (
        device.download(device.view_of(device.scratch(name, 4 * np.prod(shape)), shape, "int32"))
        for name, shape in shapes.items()
    )
    total = SimpleNamespace(**dict(zip(JOB, jobs[slots], strict=True)))
    tiled = tiles[0]
    if padded:
        jobs = jobs[slots + 1 :][: jobs[slots, 0]]
        assert len(jobs) == sum(-(-n // 64) for n in rows)
        tiled = np.count_nonzero(tiles[jobs[:, 0]] == 0)
    assert tiled * sizes["heads"] <= sizes["work_count"]
    assert total.items <= sizes["stream_count"]
    assert total.partials <= sizes["partial_rows"]
    streamed = jobs[jobs[:, JOB.index("splits")] > 0]
    return tiled, SimpleNamespace(**dict(zip(JOB, streamed.T.tolist(), strict=True)))


@pytest.mark.parametrize("more", [("mask",), ("mask", "lse"), ("mask", "bias")])
@pytest.mark.parametrize("lengths", [("cu_seqlens_q", "cu_seqlens_kv"), ("q_lens", "kv_lens")])
def test_the_schedule_never_takes_the_binding_of_a_mask_or_bias(lengths, more):
    spec = ag.Spec(layout="bshd", takes=(*lengths, *more))
    passes = ag.emit(spec, arch="portable").manifest["passes"]
    pools = [x["arrays"] for each in passes for x in each["bindings"] if x["name"] == "tables"]
    assert not {"mask", "bias"} & {name for pool in pools for name in pool}
    assert ("schedule" in [each["entry"] for each in passes]) == (len(more) == 1)


@pytest.mark.parametrize(("takes", "invariant"), [(("kv_lens",), False), (("q_lens",), True)])
def test_equally_many_queries_and_batch_invariance_have_no_schedule(takes, invariant):
    program = ag.emit(ag.Spec(takes=takes), schedule=ag.Schedule(batch_invariant=invariant))
    assert [each["entry"] for each in program.manifest["passes"]] == ["attention"]


@on_both_forms
@pytest.mark.parametrize("family", FAMILIES)
def test_decodes_and_a_chunks_tail_are_streamed_and_split_by_their_keys(family, padded):
    rows, kv_lens = [1, 130, 0, 5, 1], [2500, 300, 9, 600, 40]
    tiles, streamed = scheduled(family, rows, kv_lens, padding=3, padded=padded)
    # The rows after the last packed sequence are a tile too.
    assert tiles == 2 + (not padded)
    assert streamed.q_len == [1, 2, 5, 1]
    assert streamed.splits == [10, 2, 3, 1]


@on_both_forms
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tile_that_the_device_would_wait_for_is_streamed(family, padded):
    tiles, streamed = scheduled(family, [60, 40, 60], [60, 3000, 60], padded=padded)
    assert (tiles, streamed.q_len, streamed.splits) == (2, [40], [12])
    tiles, streamed = scheduled(family, [20] * 12, [600] * 12, padded=padded)
    assert (tiles, streamed.q_len) == (12, [])


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_more_tiles_than_the_schedule_has_threads(family):
    rng = np.random.default_rng(1)
    q_lens = rng.choice([0, 1, 1, 2, 16, 17], 300)
    tiles, streamed = scheduled(family, q_lens, rng.integers(0, 40, 300))
    assert tiles == np.count_nonzero(q_lens == 17)
    assert streamed.q_len == [n for n in q_lens if 0 < n <= 16]


@pytest.mark.parametrize("family", FAMILIES)
def test_more_padded_sequences_than_the_schedule_has_threads(family):
    rng = np.random.default_rng(1)
    q_lens = rng.choice([0, 1, 1, 2, 16, 17, 66], 150)
    tiles, streamed = scheduled(family, q_lens, rng.integers(0, 40, 150), padded=True)
    assert tiles == np.count_nonzero(q_lens > 16)
    assert sorted(streamed.q_len) == sorted(n % 64 for n in q_lens if 0 < n % 64 <= 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_of_nothing_but_padding_has_no_job(family):
    tiles, streamed = scheduled(family, [0, 0], [9, 40], padding=70, padded=True)
    assert (tiles, streamed.q_len) == (0, [])


@pytest.mark.wide
@on_both_forms
@pytest.mark.parametrize("family", FAMILIES)
def test_splits_grow_once_they_would_fill_any_device(family, padded):
    _, streamed = scheduled(family, [1] * 70, [30_000, *[4000] * 69], padded=padded)
    assert 1500 < KV_HEADS * (sum(streamed.splits) - 70) < 2048
    assert streamed.splits[0] > 7 * streamed.splits[1]


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_a_streamed_tiles_padding_is_written(family):
    options = dict(q_lens=[2, 66, 0, 5])
    tiles, streamed = scheduled(family, [40, 100, 9, 5], [700, 80, 9, 30], **options)
    assert (tiles, streamed.q_len) == (4, [2, 2, 5])
