"""A repeated call skips its checks and its planning, and must notice all that has changed."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen.api.attending import ATTENTION, forget_replays
from attngen.conformance.subject import SUBJECTS
from attngen.dispatch import loading
from attngen.runtime.launch import Launcher
from attngen.runtime.webgpu import launch as webgpu_launch
from tests.support.backends import assert_close, normal, qkv

REACH = 1
SETTINGS = SimpleNamespace(reach=1)


@pytest.fixture
def long_ways(monkeypatch):
    calls, real = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *a: calls.append(a[0]) or real(*a))
    return calls


def resident(target, *shape):
    return [ag.to_device(x, target=target) for x in qkv(*shape)]


def test_a_keyword_read_from_a_file_stays_text(target):
    arrays, bias = resident(target, 1, 2, 9, 8), ag.to_device(normal(9, 9), target=target)
    for name in (np.str_("bias"), "bias"):
        out = ag.attention(*arrays, scale=0.7, **{name: bias})
        assert_close(out, *arrays, scale=0.7, bias=bias)


def test_other_arrays_of_the_same_layout(target, long_ways):
    arrays, lens = resident(target, 2, 2, 9, 8), ag.to_device([9, 9], target=target)
    kernel = ag.compile(ag.Spec(head_dim=8, takes=("kv_lens",)), target=target)
    for turn in range(3):
        arrays = [*arrays[1:], arrays[0]]
        lens.assign([9 - turn, turn])
        out, lse = kernel.state(*arrays, kv_lens=lens)
        assert_close(out, *arrays, lse=lse.numpy(), kv_lens=lens)
        assert_close(kernel(*arrays, kv_lens=lens, out=out), *arrays, kv_lens=lens)
    assert len(long_ways) == 2


def unseen(target, array):
    return SUBJECTS[target].unseen(array)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_new_lengths_are_not_planned_anew(target, layout, long_ways):
    forget_replays()
    for batch, q_len, kv_len in ((2, 3, 5), (2, 3, 6), (1, 1, 300), (3, 40, 41), (2, 17, 1)):
        q, (k, v) = normal(batch, 4, q_len, 8), qkv(batch, 2, kv_len, 8)[1:]
        rows = [x if layout == "bhsd" else x.swapaxes(1, 2) for x in (q, k, v)]
        arrays = [ag.to_device(x, target=target) for x in rows]
        options = dict(layout=layout, causal=True, q_lens=unseen(target, [q_len - 1] * batch))
        options["bias"] = ag.to_device(normal(4, 1, kv_len), target=target)
        out, lse = ag.attention_state(*arrays, **options)
        assert_close(out, *arrays, lse=lse.numpy(), **options)
    # Once for the decode kernel, and once for prefill.
    assert len(long_ways) == len(set(long_ways)) <= 3


def test_what_has_long_been_the_same_may_still_change(target, long_ways):
    forget_replays()
    for batch, q_len, kv_len in [*((1, 1, n) for n in range(1, 20)), (2, 1, 9), (1, 3, 9)]:
        arrays = [
            ag.to_device(normal(batch, 2, n, 8), target=target) for n in (q_len, *[kv_len] * 2)
        ]
        assert_close(ag.attention(*arrays, causal=True), *arrays, causal=True)
    assert len(long_ways) == 1


def test_new_batches_of_packed_queries_on_pages(target, long_ways):
    forget_replays()
    for counts, pages, size in (([2, 1], 4, 3), ([1, 1, 5], 9, 2), ([14], 7, 6)):
        batch, (k, v) = len(counts), qkv(pages, size, 2, 8)[1:]
        arrays = [ag.to_device(x, target=target) for x in (normal(sum(counts), 2, 8), k, v)]
        table = np.arange(pages // batch * batch)[::-1].reshape(batch, -1)
        options = dict(layout="bshd", causal=True, page_table=unseen(target, table))
        options["cu_seqlens_q"] = unseen(target, np.cumsum([0, *counts]))
        assert_close(ag.attention(*arrays, **options), *arrays, **options)
    assert len(long_ways) == 1
    with pytest.raises(ag.InputError, match="page_table must have the shape"):
        ag.attention(*arrays, **options | dict(cu_seqlens_q=unseen(target, [0, 9, 14])))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(v=(2, 2, 8, 8)), "k and v must agree"),
        (dict(q=(3, 2, 4, 8), out=(3, 2, 4, 8)), "one batch size"),
        (dict(q=(2, 2, 4, 16)), "one head_dim"),
        (dict(q=(2, 4, 8)), "must all have 4 axes"),
        (dict(out=(2, 2, 5, 8)), "out must have the shape"),
        (dict(bias=(4, 6)), "bias must broadcast"),
        (dict(sinks=(3,)), "sinks must have the shape"),
    ],
)
def test_shapes_that_disagree_are_still_refused(target, changes, message):
    shapes = dict(q=(2, 2, 4, 8), k=(2, 2, 7, 8), v=(2, 2, 7, 8), out=(2, 2, 4, 8))
    shapes |= dict(bias=(4, 7), sinks=(2,))

    def call(shapes):
        ag.attention(
            **{name: ag.to_device(normal(*x), target=target) for name, x in shapes.items()}
        )

    call(shapes)
    with pytest.raises(ag.InputError, match=message):
        call(shapes | changes)


def test_sizes_that_no_array_shows_are_still_checked(target):
    q, k, v = resident(target, 1, 4, 8)
    pools = resident(target, 3, 1, 4, 8)[1:]
    ag.attention(q, k, v, kv_lens=unseen(target, [4]))
    with pytest.raises(ag.InputError, match="kv_lens must have the shape"):
        ag.attention(q, k, v, kv_lens=unseen(target, [4, 4]))
    mask = unseen(target, np.ones(8, bool))
    ag.attention(q, *pools, mask=mask, page_table=unseen(target, [[0, 1]]))
    with pytest.raises(ag.InputError, match="mask must broadcast"):
        ag.attention(q, *pools, mask=mask, page_table=unseen(target, [[0, 1, 2]]))


def test_a_function_is_checked_at_each_new_length_and_not_planned(target, long_ways):
    ids = unseen(target, np.arange(6) // 4)
    options = dict(mask_mod=ag.variants.documents(), inputs={"document_ids": ids})
    forget_replays()
    for length in (5, 6):
        arrays = resident(target, 1, length, 8)
        assert_close(ag.attention(*arrays, **options), *arrays, **options)
    assert len(long_ways) == 1
    with pytest.raises(ag.InputError, match="too short"):
        ag.attention(*resident(target, 1, 7, 8), **options)


def test_append_and_merge_repeat_and_resize_too(target, long_ways):
    def put(*arrays):
        return [ag.to_device(x, target=target) for x in arrays]

    for length in (3, 3, 5):
        cache, new = np.zeros((2, 1, 2 * length, 20), np.float32), normal(2, 1, length, 20)
        caches = put(cache, cache)
        ag.append_kv(*caches, *put(new, new), kv_lens=unseen(target, [0, length]))
        cache[0, :, :length], cache[1, :, length:] = new
        np.testing.assert_array_equal(caches, [cache, cache])
        lse = np.zeros((2, 1, length), np.float32)
        out, total = ag.merge_states([put(new, lse), put(3 * new, lse)], layout="bhsd")
        np.testing.assert_allclose(out, 2 * new, rtol=1e-6)
        np.testing.assert_allclose(total, np.log(2), rtol=1e-6)
    assert len(long_ways) == 2
    with pytest.raises(ag.InputError, match="an array of its own"):
        ag.append_kv(caches[0], caches[0], *put(new, new), kv_lens=unseen(target, [0, 0]))


def test_a_written_array_whose_new_strides_overlap_is_still_refused(target):
    def sliding(array):
        """Each head starts at the second row of the one before."""
        view = replace(array._view, strides=(64, 8, 8, 1))
        return ag.DeviceArray(view, array._device)

    (q, k, v), (out, *caches) = resident(target, 1, 2, 4, 8), resident(target, 1, 2, 4, 8)
    lens = unseen(target, [0])
    ag.attention(q, k, v, out=out)
    with pytest.raises(ag.InputError, match=r"out has the strides .* overlap itself"):
        ag.attention(q, k, v, out=sliding(out))
    ag.append_kv(*caches, k, v, kv_lens=lens)
    with pytest.raises(ag.InputError, match=r"v_cache has the strides .* overlap itself"):
        ag.append_kv(caches[0], sliding(caches[1]), k, v, kv_lens=lens)


def test_a_check_launches_nothing_and_is_skipped_for_a_known_call(target, long_ways, monkeypatch):
    def arguments(length, heads=2):
        _, k, v = resident(target, 1, 2, length, 8)
        return dict(q=resident(target, 1, heads, 4, 8)[0], k=k, v=v)

    forget_replays()
    ATTENTION.check(arguments(4))
    assert not long_ways
    ATTENTION.run(arguments(4))
    with pytest.raises(ag.InputError, match="multiple of"):
        ATTENTION.check(arguments(4, heads=3))
    reads = []
    monkeypatch.setattr(ATTENTION, "read", reads.append)
    for length in (4, 5):
        ATTENTION.check(arguments(length))
    assert not reads


def test_changed_options_and_an_out_that_is_now_an_input(target):
    q, k, v = resident(target, 2, 40, 8)
    out = ag.to_device(q, target=target)
    for options in ({}, dict(scale=1), dict(causal=True), dict(causal=True, q_offset=-3), {}):
        assert_close(ag.attention(q, k, v, out=out, **options), q, k, v, **options)
    np.testing.assert_array_equal(ag.attention(q, k, v, out=v), out)
    with pytest.raises(ag.InputError, match="causal must be True or False"):
        ag.attention(q, k, v, out=out, causal=1)


def test_functions_whose_captures_change(target, monkeypatch, long_ways):
    q, k, v = resident(target, 1, 9, 8)

    def by_helper(b, h, q_idx, kv_idx):
        return functions[0](b, h, q_idx, kv_idx)

    functions = (
        lambda b, h, q_idx, kv_idx: np.abs(q_idx - kv_idx) <= REACH,
        lambda b, h, q_idx, kv_idx: np.abs(q_idx - kv_idx) <= reach,
        lambda b, h, q_idx, kv_idx: np.abs(q_idx - kv_idx) <= SETTINGS.reach,
        by_helper,
    )
    for reach in (1, 1, 5):
        monkeypatch.setitem(globals(), "REACH", reach)
        monkeypatch.setattr(SETTINGS, "reach", reach)
        for function in functions:
            assert_close(ag.attention(q, k, v, mask_mod=function), q, k, v, window=(reach, reach))
    # In the second round, the three that read only numbers were not traced.
    assert len(long_ways) == 3 * 4 - 3


def test_decoding_is_chosen_by_the_call_and_never_compiled_late(target, long_ways):
    kernel = ag.compile(ag.Spec(head_dim=12), target=target)
    compiled = loading.load.cache_info().misses
    for length in (1, 16, 17):
        kernel(*qkv(1, length, 12))
    assert [x.program.manifest["schedule"].get("decode") for x in long_ways] == [True, True, None]
    assert loading.load.cache_info().misses == compiled


def test_bind_groups_are_reused_and_hold_no_dropped_array(monkeypatch):
    (q, k, v), (out, *_) = resident("wgsl", 2, 3, 8), resident("wgsl", 2, 3, 8)
    made, real = [], webgpu_launch.bind_group
    monkeypatch.setattr(webgpu_launch, "bind_group", lambda *a: made.append(1) or real(*a))
    for scale in (1, 2, 3):
        ag.attention(q, k, v, out=out, scale=scale)
    assert len(made) == 2
    buffer = weakref.ref(k._view.data)
    del k
    gc.collect()
    assert buffer() is None


def test_a_kernel_that_takes_offsets_needs_no_upload_without_them(target, long_ways):
    q, k, v = resident(target, 2, 1, 9, 8)
    kernel = ag.compile(ag.Spec(head_dim=8, causal=True, takes=("q_offset",)), target=target)
    for q_offset in (None, -2, None, -2):
        assert_close(kernel(q, k, v, q_offset=q_offset), q, k, v, causal=True, q_offset=q_offset)
    assert len(long_ways) == 2
