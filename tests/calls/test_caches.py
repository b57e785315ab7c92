"""What calls on quantized, scaled and latent caches refuse, and what their replays notice."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from attngen.base import dtypes
from attngen.base.arrays import DeviceArray, view_of
from attngen.oracle.caches import quantized
from tests.support.backends import assert_close, normal, qkv, require
from tests.support.commands import attngen

Q, K, V = qkv(2, 2, 3, 32, keys=(2, 2, 5))
BYTES, BLOCKS = K.astype(np.int8), np.zeros((2, 2, 5, 34), np.uint8)
ONES = np.ones((2, 2, 5, 1), np.float32)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((Q, BYTES, V), {}, "k and v must share one dtype; found int8 and float32"),
        ((Q, BLOCKS, BLOCKS), {}, 'Pass kv_dtype="q8_0"'),
        ((Q, BLOCKS, BLOCKS), dict(kv_dtype="q8"), "kv_dtype must be"),
        ((Q, BLOCKS, BLOCKS), dict(kv_dtype="q4_0"), "q4_0 takes 18 for every 32 elements"),
        ((Q[..., :16], BLOCKS, BLOCKS), dict(kv_dtype="q8_0"), "head_dim must be a multiple of 32"),
        ((Q, BYTES, BYTES), dict(kv_dtype="q8_0"), "must have the dtype uint8; found int8"),
        ((Q, K.astype(np.int16), V.astype(np.int16)), {}, "The dtype of k and v must be"),
        ((Q, BYTES, BYTES), dict(k_scale=np.ones(2)), r"k_scale must .* \(2, 2, 5, 1\)"),
        ((Q, BYTES, BYTES), dict(v_scale=np.ones((3, 1))), "v_scale must be a number, or"),
        ((Q, BYTES, BYTES), dict(k_scale=np.inf), "k_scale must be"),
        ((Q, K, None), {}, "say how many with v_head_dim"),
        ((Q, K, V), dict(v_head_dim=16), "the rows of v hold 32"),
        ((Q, K, None), dict(v_head_dim=33), "v_head_dim must be at most 32"),
        ((Q, K, None), dict(v_head_dim=16, v_scale=2), "Leave v_scale out"),
        ((Q, K, None), dict(v_head_dim=16, rope=ag.Rope(style="half")), "would rotate some"),
    ],
)
def test_attention_refuses(arrays, options, message):
    with pytest.raises(ag.InputError, match=message):
        ag.attention(*arrays, **options)


@pytest.mark.parametrize(
    ("cache", "options", "message"),
    [
        (BYTES, dict(k_scale=ONES), "writes to v_scale, which the call lacks"),
        (BYTES, dict(k_scale=ONES, v_scale=ONES), "k_scale and v_scale must each be an array"),
        (BYTES, dict(k_scale=ONES[:1], v_scale=ONES), "k_scale must have the shape of the cache"),
        (BYTES, dict(k_scale=0.5, v_scale=ONES), "k_scale must have the shape of the cache"),
        (BYTES, dict(k_scale=ONES.astype(np.float16), v_scale=ONES), "writes float32"),
        (BLOCKS, dict(kv_dtype="q8_0"), "is for a cache of float8_e4m3fn or int8"),
        (BLOCKS[..., :33], dict(kv_dtype="q8_0"), "k_cache counts bytes"),
    ],
)
def test_append_refuses(cache, options, message):
    with pytest.raises(ag.InputError, match=message):
        ag.append_kv(cache, cache.copy(), Q, Q, kv_lens=[0, 0], compute_scales=True, **options)


def test_a_written_array_may_not_overlap_itself():
    whole, new = np.zeros((1, 1, 8, 4), np.float32), np.ones((1, 1, 1, 4), np.float32)
    sliding = np.lib.stride_tricks.as_strided(whole, strides=(0, 0, 8, 4))
    with pytest.raises(ag.InputError, match=r"k_cache has the strides .* overlap itself"):
        ag.append_kv(sliding, whole.copy(), new, new, kv_lens=[0])
    ag.append_kv(whole[:, :, ::-3], whole[:, :, ::3].copy(), new, new, kv_lens=[1])
    assert whole.any(axis=-1).ravel().nonzero()[0].tolist() == [4]


def test_only_true_computes_scales(target):
    new, scales = np.full((1, 1, 1, 4), 2, np.float32), np.full((1, 1, 1, 1), 0.5, np.float32)
    caches = np.zeros((2, 1, 1, 1, 4), np.int8)
    options = dict(kv_lens=[0], k_scale=scales, v_scale=0.25, target=target)
    ag.append_kv(*caches, new, new, compute_scales=np.False_, **options)
    assert (caches[..., 0].ravel().tolist(), scales.item()) == ([4, 8], 0.5)
    with pytest.raises(ag.InputError, match="compute_scales must be True or False"):
        ag.append_kv(*caches, new, new, compute_scales=0, **options)


@pytest.mark.parametrize(
    "options", [dict(k=BYTES, v=BYTES), dict(k_scale=2), dict(v=None, v_head_dim=32)]
)
def test_gradients_are_refused(options):
    given = dict(q=Q, k=K, v=V, state=(Q, Q[..., 0]), grad_out=Q) | options
    with pytest.raises(ag.UnsupportedError, match="has no gradients"):
        ag.attention_backward(**given)


def test_a_kernel_takes_only_its_own_cache():
    kernel = ag.compile(ag.Spec(head_dim=32, v_head_dim=8, v_in_k=True), target="wgsl")
    with pytest.raises(ag.InputError, match="dtype float32; found int8"):
        kernel(Q, BYTES, None)
    with pytest.raises(ag.InputError, match="Pass v=None"):
        kernel(Q, K, V[..., :8])

    # On a device, where a second call replays the first.
    q, k, other = (ag.to_device(x, target="wgsl") for x in (Q, K, V))
    own, foreign = (
        DeviceArray(replace(view := view_of("k", x), shape=(2, 2, 5, 8)), view.owner)
        for x in (k, other)
    )
    for _ in range(2):
        assert_close(kernel(q, k, own), Q, K, K[..., :8].copy())
    with pytest.raises(ag.InputError, match="Pass v=None"):
        kernel(q, k, foreign)


def test_numbers_as_scales_at_changing_sizes():
    for scale, batch, keys in ((0.5, 1, 5), (0.5, 1, 5), (0.5, 3, 9), (0.25, 3, 9)):
        q, k = normal(batch, 1, 1, 8), (9 * normal(batch, 1, keys, 8)).astype(np.int8)
        arrays = [ag.to_device(x, target="wgsl") for x in (q, k, k)]
        out = ag.attention(*arrays, k_scale=scale, v_scale=2)
        assert_close(out, q, k * np.float32(scale), k * np.float32(2))


@pytest.mark.parametrize("dtype", ["int8", "uint8", dtypes.FLOAT8])
@pytest.mark.parametrize("target", ["wgsl", "cuda"])
def test_bytes_stay_bytes_on_a_device_and_widen_as_a_table(target, dtype):
    require(target)
    table = np.arange(255, dtype=np.uint8).view(dtypes.numpy_dtype(dtype)).reshape(1, 5, 51)
    view = view_of("table", ag.to_device(table, target=target))
    assert view.nbytes == 255
    wide = view.owner.download(
        view.owner.memory("ours").packed_copy(view, dtypes.table_dtype(dtype))
    )
    np.testing.assert_array_equal(wide, table.astype(wide.dtype))


def test_the_command_runs_a_latent_cache_of_blocks(tmp_path):
    np.savez(tmp_path / "in.npz", q=Q, k=quantized(K, "q4_0"), k_scale=0.5)
    flags = "--kv-dtype q4_0 --v-in-k --v-head-dim 16 --check"
    assert "ok" in attngen(f"run {tmp_path}/in.npz -o {tmp_path}/out.npz {flags}").stdout


def test_a_spec_keeps_its_cache_in_json():
    spec = ag.Spec(v_head_dim=32, kv_dtype="q4_0", v_in_k=True, takes=("k_scale",))
    assert ag.Spec.from_json(spec.to_json()) == spec
    assert ag.Spec(dtype="float16", kv_dtype=np.float16) == ag.Spec(dtype="float16")
