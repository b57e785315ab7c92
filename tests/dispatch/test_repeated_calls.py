"""A repeated call skips its checks and its planning, and must notice all that has changed."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen.dispatch import loading
from attngen.runtime.launch import Launcher
from attngen.runtime.webgpu import launch as webgpu_launch
from tests.support.backends import assert_close, qkv

REACH = 1
SETTINGS = SimpleNamespace(reach=1)


@pytest.fixture
def long_ways(monkeypatch):
    calls, real = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *a: calls.append(a[0]) or real(*a))
    return calls


def resident(target, *shape):
    return [ag.to_device(x, target=target) for x in qkv(*shape)]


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
    # In the second round, the two that capture only numbers were not traced.
    assert len(long_ways) == 3 * 4 - 2


def test_decoding_is_chosen_by_the_call_and_never_compiled_late(target, long_ways):
    kernel = ag.compile(ag.Spec(head_dim=12), target=target)
    compiled = loading.load.cache_info().misses
    for length in (1, 16, 17):
        kernel(*qkv(1, length, 12))
    assert [x.program.manifest["schedule"].get("decode") for x in long_ways] == [True, True, None]
    assert loading.load.cache_info().misses == compiled


def test_bind_groups_are_reused_and_hold_no_dropped_array(monkeypatch):
    made, real = [], webgpu_launch.bind_group
    monkeypatch.setattr(webgpu_launch, "bind_group", lambda *a: made.append(1) or real(*a))
    (q, k, v), (out, *_) = resident("wgsl", 2, 3, 8), resident("wgsl", 2, 3, 8)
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
