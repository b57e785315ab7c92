"""Every family against the oracle, over the variants that need no custom function."""

import pytest

from tests.backends import assert_sample, assert_verified
from tests.specs import BUILT_IN, LENGTHS

MODEL_SIZES = [(72, 72), (80, 80), (96, 96), (192, 128), (256, 256)]
ODD_SIZES = [(1, 1), (3, 5), (8, 24), (33, 2), (130, 67), (512, 512)]


@pytest.mark.parametrize("name", BUILT_IN)
def test_variant(backend, name):
    assert_verified(backend.compile(**BUILT_IN[name]))


@pytest.mark.parametrize(("head_dim", "v_head_dim"), MODEL_SIZES + ODD_SIZES)
def test_head_size(backend, head_dim, v_head_dim):
    dtype = "bfloat16" if head_dim % 3 else "float16"
    sizes = dict(head_dim=head_dim, v_head_dim=v_head_dim)
    assert_verified(backend.compile(**sizes, dtype=dtype, causal=True, takes=("kv_lens",)))


@pytest.mark.wide
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("head_dim", [2, 7, 12, 24, 40, 63, 65, 104, 136, 160, 200, 248, 257, 511])
def test_more_head_sizes(backend, head_dim, dtype):
    v_head_dim = 264 - head_dim if head_dim < 256 else head_dim
    kernel = backend.compile(head_dim=head_dim, v_head_dim=v_head_dim, dtype=dtype, causal=True)
    assert_sample(kernel, q_len=150, kv_len=290)


def test_tile_sizes(backend):
    tiles = {
        "wgmma": [(64, 16), (64, 256), (128, 48), (192, 64)],
        "mma": [(16, 16), (48, 80), (64, 128), (256, 32)],
        "turing_mma": [(16, 16), (48, 80), (64, 128), (256, 32)],
        "general": [(32, 1), (64, 7), (128, 64)],
        "decode_mma": [(1, 16), (7, 48), (64, 256)],
    }.get(backend.family, [(1, 1), (7, 5), (32, 64), (20 if backend.decodes else 256, 12)])
    for tile_q, tile_kv in tiles:
        schedule = dict(tile_q=tile_q, tile_kv=tile_kv)
        kernel = backend.compile(schedule, window=(2 * tile_kv, 1), takes=LENGTHS)
        assert (kernel.schedule.tile_q, kernel.schedule.tile_kv) == (tile_q, tile_kv)
        assert_verified(kernel)


def test_other_knobs(backend):
    knobs = {
        "wgmma": [dict(stages=2), dict(stages=4), dict(threads=256)],
        "mma": [dict(tile_q=64, threads=128), dict(threads=256)],
        "turing_mma": [dict(tile_q=64, threads=128), dict(threads=128)],
        "decode_mma": [dict(threads=32, stages=2), dict(threads=224, stages=5)],
    }.get(backend.family, [dict(lanes=1), dict(lanes=2), dict(lanes=4, tile_q=16, threads=64)])
    for schedule in knobs:
        assert_verified(backend.compile(schedule, causal=True))


@pytest.mark.parametrize("scale", [1.0, 1e-3, 0.0, -0.4])
def test_scale_per_call(backend, scale):
    kernel = backend.compile(causal=True, takes=("lse",))
    assert_sample(kernel, dict(scale=scale), q_len=140, kv_len=400)


@pytest.mark.parametrize("q_offset", [0, -70, 33, 10_000, -10_000])
def test_offset_per_call(backend, q_offset):
    for fields in (dict(causal=True), dict(window=(37, 0))):
        kernel = backend.compile(**fields, takes=("lse",))
        assert_sample(kernel, dict(q_offset=q_offset), q_len=140, kv_len=270, fill="probe")


def test_more_tiles_than_the_device_runs_at_once(backend):
    kernel = backend.compile(causal=True, takes=LENGTHS)
    batch = 70 if backend.target == "cuda" else 5
    assert_sample(kernel, q_len=450, kv_len=520, batch=batch, kv_heads=3)
