"""A sample of the portable kernels, run on D3D12 through FXC, and compiled by DXC."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from attngen.api.backward import by_array, describe_backward
from attngen.oracle.backward_tolerance import expect_gradients
from attngen.oracle.caches import quantized
from tests.support import gallery
from tests.support.backends import assert_close, normal, qkv
from tests.support.small_devices import small_device, use
from tests.windows import dxc

PORTABLE = dict(target="wgsl", arch="portable")
ROPE = ag.Rope(style="half", dim=6, dim_offset=1)
TWO_LISTS = replace(ROPE, scaling=ag.scaling.LongRoPE([1, 2, 3], [1, 5, 9], 30, factor=32))


def test_dxc_can_refuse():
    assert "undeclared identifier" in dxc.errors("[numthreads(1, 1, 1)] void f() { x; }", "f")


@pytest.mark.parametrize("name", [name for name in gallery.KERNELS if "portable" in name])
def test_gallery(passes, name):
    spec, schedule = gallery.KERNELS[name][0], ag.Schedule(decode="decode" in name)
    report = ag.verify(ag.compile(spec, schedule=schedule, **PORTABLE))
    assert report.ok, report
    manifest = ag.emit(spec, schedule=schedule, **PORTABLE).manifest
    assert passes >= {each["entry"] for each in manifest["passes"]}


def test_rope_and_hidden_nan_on_odd_heads(passes):
    q, k, v = qkv(2, 2, 45, 11)
    options = dict(rope=TWO_LISTS, kv_lens=[45, 9], mask=normal(45, 45) > -1)
    options["mask"][:, 5], k[:, :, 5], v[:, :, 5] = False, np.nan, np.nan
    schedule = ag.Schedule(k_rotation="prepass", decode=False)
    out, lse = ag.attention_state(q, k, v, **options, schedule=schedule, **PORTABLE)
    assert np.isfinite(out).all()
    assert_close(out, q, k, v, lse=lse, **options)
    assert passes >= {"choose_rope_list", "rotate_keys", "summarise_mask", "attention"}


def test_a_chunk_among_decodes_with_a_16_bit_bias(passes):
    q, (_, k, v) = normal(82, 4, 8), qkv(30, 16, 2, 8)
    options = dict(layout="bshd", causal=True, cu_seqlens_q=[0, 1, 81, 82], kv_lens=[470, 90, 7])
    options |= dict(page_table=np.tile(np.arange(30), (3, 1)), bias=normal(480, dtype="float16"))
    assert_close(ag.attention(q, k, v, **options, **PORTABLE), q, k, v, **options)
    assert passes >= {"schedule", "attention", "stream_attention", "merge"}


@pytest.mark.parametrize("kv_dtype", ["q4_0", "int8"])
def test_decoding_that_loads_a_step_early(passes, kv_dtype):
    q, k, v = qkv(2, 2, 3, 32, keys=(2, 1, 300))
    k, v = (quantized(x, kv_dtype) for x in (k, v))
    options = dict(kv_dtype=kv_dtype, k_scale=0.5, kv_lens=[300, 9], window=(200, 0))
    assert_close(ag.attention(q, k, v, **options, **PORTABLE), q, k, v, **options)
    assert passes >= {"attention", "merge"}


def test_a_power_that_decides_which_tiles_are_visited(passes):
    q, k, v = qkv(1, 3, 40, 8)
    options = dict(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < (3.3 * 2.5**h).astype(int) + 1)
    options["q_offset"] = 0
    assert_close(ag.attention(q, k, v, **options, **PORTABLE), q, k, v, **options)
    assert "attention" in passes


def test_slices(monkeypatch, passes):
    use(monkeypatch, small_device(binding=2**13))
    q, k, v = qkv(1, 1, 700, 7, dtype="float16")
    assert_close(ag.attention(q, k, v, causal=True, **PORTABLE), q, k, v, causal=True)
    assert "join_slices" in passes


def test_functions_and_nan(passes):
    def score_mod(score, b, h, q_idx, kv_idx):
        root = np.sqrt(q_idx - kv_idx + 0.5)
        return score + np.where(root != root, (q_idx - kv_idx) % 3, 1 / root) + 1.5 ** (h // 2)

    q, k, v = qkv(1, 3, 40, 8)
    k[0, 1, 20] = np.nan
    options = dict(score_mod=score_mod, softcap=5, window=(9, 4), sinks=[0.0, 1.0, -1.0])
    out = ag.attention(q, k, v, **options, **PORTABLE)
    assert np.isnan(out).any(-1).sum() == 14
    assert_close(out, q, k, v, **options)
    assert "attention" in passes


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 8), ("bfloat16", 7)])
def test_append_then_decode_on_pages(passes, dtype, dim):
    q, (_, k, v) = normal(2, 4, 1, dim, dtype=dtype), qkv(2, 2, 40, dim, dtype=dtype)
    caches = [np.full((6, 2, 16, dim), np.nan, q.dtype) for _ in "kv"]
    shared = dict(page_table=[[5, 0, 3], [2, 4, 1]], rope=replace(ROPE, rotate="q"), **PORTABLE)
    ag.append_kv(*caches, k, v, kv_lens=[0, 0], **shared)
    out = ag.attention(q, *caches, kv_lens=[40, 40], **shared)
    assert_close(out, q, k, v, rope=ROPE)
    assert passes >= {"append", "attention", "merge"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_merge_states(passes, dtype):
    outs, lses = normal(2, 3, 5, 7, dtype=dtype), normal(2, 3, 5)
    lses[0, 0, 0], lses[1, 1, 1] = -np.inf, np.nan
    out, lse = ag.merge_states(zip(outs, lses, strict=True), **PORTABLE)
    weights = np.exp(lses.astype(float))
    wanted = ((weights / weights.sum(0))[..., None] * outs.astype(float)).sum(0)
    np.testing.assert_allclose(lse, np.log(weights.sum(0)), atol=1e-5)
    rounding = float(np.spacing(outs.dtype.type(1)))
    np.testing.assert_allclose(out.astype(float), wanted, rtol=rounding, atol=1e-5)
    assert "merge_states" in passes


def test_gradients(passes):
    q, k, v = qkv(1, 2, 45, 7, keys=(1, 1))
    options = dict(mask=normal(45, 45) > -1, bias=normal(45), sinks=normal(2))
    options["mask"][:, 5], k[:, :, 5], v[:, :, 5] = False, np.nan, np.nan
    state = ag.attention_state(q, k, v, **options, **PORTABLE)
    options["wrt"] = ["bias", "sinks"]
    found = by_array(ag.attention_backward(q, k, v, state, q, **options, **PORTABLE))
    expected = expect_gradients(describe_backward(q, k, v, q, **options))
    assert max(expected.shares_used(found).values()) <= 1
    assert passes >= {"query_gradients", "key_gradients", "sum_grad_bias", "sink_gradients"}


def test_gradients_of_packed_sequences(passes):
    q, k, v = qkv(45, 1, 8)
    options = dict(layout="bshd", cu_seqlens_q=[0, 40, 45], cu_seqlens_kv=[0, 9, 45])
    state = ag.attention_state(q, k, v, **options, **PORTABLE)
    found = by_array(ag.attention_backward(q, k, v, state, q, **options, **PORTABLE))
    expected = expect_gradients(describe_backward(q, k, v, q, **options))
    assert max(expected.shares_used(found).values()) <= 1
    assert passes >= {"query_gradients", "key_gradients"}
