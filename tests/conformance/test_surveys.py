"""WGSL calls whose slices are sized by a survey of their tables."""

import struct
from operator import attrgetter

import numpy as np
import pytest

import attngen as ag
from attngen.runtime.webgpu.launch import WebGpuExecutable
from tests.support.backends import assert_close, qkv, require_subject
from tests.support.small_devices import small_device, use

DIM, LENGTH, WORK = 8, 2048, 2**30 // 10
PAIR_WORK = 4 * DIM + 32
# Gradients measure a mask's terms only from this many tokens on.
MEASURED_LENGTH = 8192
PREFILL = dict(target="wgsl", schedule=ag.Schedule(decode=False))


def documents(b, h, q, kv, *, ids):
    return ids[b, h, q] == ids[b, h, kv]


def ids_of(length, size=32, batch=1, heads=1):
    return np.tile(np.arange(length, dtype=np.int32) // size, (batch, heads, 1))


@pytest.fixture
def submissions(monkeypatch):
    """The parameters of each, those of a survey included."""
    made, write = [], WebGpuExecutable._write

    def record(self, params):
        fields = self._manifest["params"]["fields"]
        made.append({x["name"]: struct.unpack_from("<i", params, x["offset"])[0] for x in fields})
        made[-1]["schedule"] = self._manifest["schedule"]
        write(self, params)

    monkeypatch.setattr(WebGpuExecutable, "_write", record)
    return made


@pytest.fixture
def surveys(monkeypatch):
    made, launch = [], WebGpuExecutable._launch_surveyed
    monkeypatch.setattr(
        WebGpuExecutable, "_launch_surveyed", lambda *a: made.append(1) or launch(*a)
    )
    return made


@pytest.fixture
def small(monkeypatch):
    return lambda **limits: use(monkeypatch, small_device(**{"work": WORK} | limits))


def most_keys(submissions):
    """In a slice after the survey."""
    return max(x["end_key"] - x["first_key"] for x in submissions[1:])


def assert_timely(slices, ids):
    """Counts each tile in which `documents` shows a pair."""
    for x in slices:
        tile_q, tile_kv = x["schedule"]["tile_q"], x["schedule"]["tile_kv"]
        rows, tiles = np.s_[x["first_row"] : x["first_row"] + x["slice_rows"]], 0
        for b, h in np.ndindex(x["slice_batch"], x["slice_heads"]):
            own = ids[x["first_batch"] + b, x["first_head"] + h]
            q, kv = np.nonzero(own[rows, None] == own[x["first_key"] : x["end_key"]])
            tiles += len(np.unique(q // tile_q * len(own) + kv // tile_kv))
        assert tiles * tile_q * tile_kv * PAIR_WORK <= WORK


@pytest.mark.parametrize("family", [pytest.param("tiled", marks=pytest.mark.wide), "subgroup"])
def test_each_call_gets_the_slices_that_its_table_needs(small, submissions, surveys, family):
    placement = require_subject(f"wgsl-{family}").placement()
    small()
    q, k, v = (ag.to_device(x, target="wgsl") for x in qkv(2, 2, LENGTH, DIM))
    sparse = ids_of(LENGTH, batch=2, heads=2)
    one_dense_head, one_long_document = sparse.copy(), sparse.copy()
    one_dense_head[1, 1], one_long_document[1, 0, -700:] = 0, -1
    table, counts = ag.to_device(sparse, target="wgsl"), []
    for ids in (sparse, one_dense_head, one_long_document, 0 * sparse, sparse):
        table.assign(ids)
        submissions.clear()
        out = ag.attention(q, k, v, mask_mod=documents, inputs={"ids": table}, **placement)
        assert_close(out, q, k, v, mask_mod=documents, inputs={"ids": ids})
        assert_timely(submissions[1:], ids)
        counts.append(len(submissions) - 1)
    dense = 4 * LENGTH**2 * PAIR_WORK // WORK
    assert len(surveys) == 5
    assert counts[0] == counts[4] == 1
    assert counts[1] == counts[3] >= dense == 10


def test_a_call_of_few_slices_has_no_survey(small, submissions, surveys):
    small()
    q, k, v = qkv(1, 1, LENGTH, DIM)
    options = dict(mask_mod=documents, inputs={"ids": ids_of(LENGTH)})
    assert_close(ag.attention(q, k, v, target="wgsl", **options), q, k, v, **options)
    assert 1 < len(submissions) <= 8
    assert not surveys


def test_slices_grow_with_the_length(small, submissions):
    small(work=2**28)
    counts = []
    for length in (10_240, 102_400):
        q, k, v = qkv(1, 1, length, DIM)
        options = dict(mask_mod=documents, causal=True)
        submissions.clear()
        out = ag.attention(q, k, v, inputs={"ids": ids_of(length)}, target="wgsl", **options)
        counts.append(len(submissions))
        last = (x[:, :, -320:] for x in (out, q, k, v))
        assert_close(*last, inputs={"ids": ids_of(320)}, **options)
    assert counts[1] <= 5 * counts[0] <= 10


def test_tiles_that_bounds_cannot_rule_out_count_as_seen(small, submissions):
    """Their pairs are tried, though few show one."""
    small()
    q, k, v = qkv(1, 1, 2 * LENGTH, DIM)
    ids = np.random.default_rng(0).permutation(2 * LENGTH).astype(np.int32)[None, None]
    out = ag.attention(q, k, v, mask_mod=documents, inputs={"ids": ids}, target="wgsl")
    np.testing.assert_allclose(out, v, rtol=1e-6)
    assert len(submissions) > 10


def test_what_a_survey_has_no_time_for_counts_as_seen(small, submissions, surveys):
    small(work=2**21)
    q, k, v = qkv(1, 1, 64, DIM, keys=(1, 1, LENGTH))
    ids = np.minimum(ids_of(LENGTH), 50)
    options = dict(mask_mod=documents, inputs={"ids": ids}, q_offset="end")
    assert_close(ag.attention(q, k, v, **PREFILL, **options), q, k, v, **options)
    assert surveys
    assert submissions[0]["survey_steps"] == 8
    assert most_keys(submissions) <= 32


KEYS = 2**14
IDS, STARTS = ids_of(KEYS, batch=2, heads=4), np.arange(KEYS, dtype=np.int32) // 50 * 50
CALLS = {
    "lengths and offsets": dict(
        mask_mod=lambda b, h, q, kv, *, ids: ids[b, q] == ids[b, kv],
        inputs={"ids": IDS[:, 0]},
        q_lens=[100, 3],
        kv_lens=[9000, KEYS],
        q_offset=np.array([5433, 16_000]),
    ),
    "terms of the row alone": dict(
        causal=True, mask_mod=lambda b, h, q, kv, *, at: kv >= at[q], inputs={"at": STARTS}
    ),
    "terms of the key alone": dict(
        mask_mod=lambda b, h, q, kv, *, at: at[kv] == 5000 * h, inputs={"at": STARTS}
    ),
    "a mask beside the table": dict(
        mask_mod=documents,
        inputs={"ids": IDS},
        q_offset=5433,
        mask=np.arange(KEYS) % 3 > 0,
        rope=ag.Rope(style="half"),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_keys_are_cut_only_to_fit_their_bindings(small, submissions, name):
    """Were every pair visible, a slice could take 1,024."""
    small(binding=2**19, work=2**28)
    q, k, v = qkv(2, 4, 140, DIM, keys=(2, 2, KEYS))
    assert_close(ag.attention(q, k, v, **PREFILL, **CALLS[name]), q, k, v, **CALLS[name])
    assert most_keys(submissions) == KEYS // 2


def test_findings_are_dropped_where_slices_split_tiles(small, submissions, surveys):
    q, k, v = qkv(1, 1, 70, DIM, keys=(1, 1, 2 * LENGTH))
    options = dict(mask_mod=documents, inputs={"ids": ids_of(2 * LENGTH)}, q_offset=0)
    options["mask"] = np.ones((70, 2 * LENGTH), bool)
    for binding, keys in ((2**19, 2 * LENGTH), (2**18, 256)):
        small(binding=binding, work=2**26)
        submissions.clear()
        assert_close(ag.attention(q, k, v, **PREFILL, **options), q, k, v, **options)
        assert most_keys(submissions) == keys
    assert len(surveys) == 2


def test_a_batch_invariant_sequence_ignores_the_tables_of_others(small, submissions, surveys):
    small(work=2**29)
    q, k, v = qkv(24, 1, LENGTH, DIM)
    options = dict(mask_mod=documents, target="wgsl", schedule=ag.Schedule(batch_invariant=True))
    ids = ids_of(LENGTH, batch=24)
    alone = ag.attention(q[:1], k[:1], v[:1], inputs={"ids": ids[:1]}, **options)
    for last in (ids[0], 0):
        ids[-1] = last
        np.testing.assert_array_equal(
            ag.attention(q, k, v, inputs={"ids": ids}, **options)[:1], alone
        )
    assert len(surveys) == 2


def gradients(ids, kv_heads=1):
    """Returns a function, so that another device can repeat the call."""
    q, k, v = qkv(*ids.shape, DIM, keys=(len(ids), kv_heads))
    options = dict(mask_mod=documents, inputs={"ids": ids}, causal=True, target="wgsl")
    state = ag.attention_state(q, k, v, **options)
    return lambda: attrgetter(*"qkv")(ag.attention_backward(q, k, v, state, q, **options))


def test_gradients_get_the_slices_that_their_table_needs(small, submissions):
    work, sparse = 2**30, ids_of(MEASURED_LENGTH, heads=2)
    one_long_document = sparse.copy()
    one_long_document[0, 1, 1000:3000] = -1
    counts = []
    for ids in (sparse, one_long_document):
        small(work=2**39)
        whole = (call := gradients(ids))()
        small(work=work)
        submissions.clear()
        for found, wanted in zip(call(), whole, strict=True):
            np.testing.assert_array_equal(found, wanted)
        # With no minima, a slice would try the pairs of every tile.
        assert all(x["key_measure_count"] and x["row_minima_size"] for x in submissions)
        counts.append(len(submissions) - 1)
    assert counts[0] == 2
    longest = 2000 * submissions[0]["schedule"]["tile_kv"] * 2 * PAIR_WORK
    for x in submissions[1:]:
        assert longest * (x["blocks_of_query_gradients"] + 2 * x["blocks_of_key_gradients"]) <= work
    assert counts[1] < 4 * MEASURED_LENGTH**2 * 2 * PAIR_WORK // work


def test_gradients_are_refused_only_if_the_survey_finds_a_workgroup_too_long(small, submissions):
    small(work=2**39)
    ids = ids_of(MEASURED_LENGTH)
    sparse, dense = gradients(ids), gradients(0 * ids)
    small(work=2**28)
    q, k, v = (x[:, :, :320] for x in qkv(*ids.shape, DIM))
    wanted = ag.reference_backward(q, k, v, q, mask_mod=documents, inputs={"ids": ids}, causal=True)
    for found, exact in zip(sparse(), (wanted.q, wanted.k, wanted.v), strict=True):
        np.testing.assert_allclose(found[:, :, :320], exact, atol=1e-4)
    submissions.clear()
    with pytest.raises(ag.UnsupportedError, match=r"device's watchdog.* a long document"):
        dense()
    assert len(submissions) == 1
