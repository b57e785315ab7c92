"""What an untuned call runs."""

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.families import choose
from attngen.dispatch import loading
from attngen.dispatch.schedules import Defaults
from attngen.program.arch import PRESETS
from attngen.program.schedule import Shape
from tests.support.backends import assert_close, qkv, require

HOPPER = PRESETS["sm_90"]


def tiles(shape, **fields):
    spec = ag.Spec(**dict(head_dim=64, dtype="bfloat16") | fields)
    _, plan = choose(spec, HOPPER, Defaults(spec, HOPPER, ag.Schedule(), 132).for_shape(shape))
    return plan.tile_q, plan.tile_kv


def test_short_rows_get_tiles_that_pad_them_less():
    assert tiles(Shape(64, 12, 197, 197)) == (128, 112)
    assert tiles(Shape(256, 12, 77, 77), head_dim=128) == (128, 80)
    assert tiles(Shape(256, 12, 77, 77)) == (80, 80)
    assert tiles(Shape(1024, 4, 144, 144)) == (48, 48)


@pytest.mark.parametrize(
    ("fields", "length", "tile"),
    [
        (dict(head_dim=32), 100, 128),
        (dict(), 197, 208),
        (dict(takes=("mask",)), 128, 128),
        (dict(head_dim=32, takes=("bias",), bias_dtype="bfloat16"), 49, 64),
    ],
)
def test_thousands_of_sequences_with_much_work_for_each_byte_get_one_wide_tile(
    fields, length, tile
):
    spec = ag.Spec(**dict(head_dim=64, dtype="bfloat16") | fields)
    chosen = Defaults(spec, HOPPER, ag.Schedule(), 132).for_shape(Shape(1024, 4, length, length))
    assert (chosen.family, chosen.tile_kv) == ("short_wgmma", tile)


def test_a_few_short_sequences_of_any_length_need_few_kernels():
    assert {tiles(Shape(1, 32, n, n)) for n in range(17, 65)} == {(64, 64)}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_short_sequences_get_a_small_block_each(arch):
    spec = ag.Spec(head_dim=64, dtype="bfloat16")
    defaults = Defaults(spec, PRESETS[arch], ag.Schedule(), 132)
    chosen = [
        defaults.for_shape(Shape(500, 8, *x)) for x in ((12, 12), (49, 49), (64, 900), (1, 12))
    ]
    assert [x.tile_q for x in chosen[:2]] == [16, 64]
    assert (chosen[2].family, chosen[2].decode) in [(None, None), ("wgmma", None)]
    assert chosen[3].tile_q == 16
    decodes = [defaults.for_shape(Shape(b, 8, 1, n)) for b, n in ((2, 12), (500, 900), (500, 90))]
    assert [(x.decode, x.threads) for x in decodes] == [(True, None), (True, None), (True, 64)]


def test_tiles_that_leave_no_room_to_stage_a_bias_still_run():
    spec = ag.Spec(head_dim=128, dtype="float16", bias_dtype="float16", takes=("bias",))
    plans = [choose(spec, HOPPER, ag.Schedule(tile_kv=128, stages=n))[1] for n in (2, 3)]
    assert [(plan.stages, plan.bias_bytes > 0) for plan in plans] == [(2, True), (3, False)]


def test_few_rows_are_spread_over_the_device():
    assert tiles(Shape(1, 12, 197, 197))[0] == 64


def test_a_chunk_of_small_heads_on_many_keys_is_decoded_two_strips_at_a_time():
    assert tiles(Shape(1, 4, 50, 5000))[0] == 32
    assert tiles(Shape(1, 4, 50, 5000), q_heads_per_kv=4)[0] == 8


def test_a_chunk_with_large_key_blocks_keeps_its_tiles():
    listed = dict(block_size=(64, 64), takes=("key_blocks",), head_dim=128, q_heads_per_kv=16)
    assert tiles(Shape(1, 32, 64, 2048), **listed)[0] >= 64


def test_tall_tiles_are_for_masks_that_show_much():
    shape = Shape(4, 32, 8192, 8192)
    assert tiles(shape, causal=True)[0] == 192
    assert tiles(shape, mask_mod=lambda b, h, q_idx, kv_idx: kv_idx <= q_idx)[0] == 192
    assert tiles(shape, window=(256, 0))[0] == 128


@pytest.mark.parametrize("shape", [Shape(1, 0, 20, 20), Shape(1, 1, 20, 0), Shape(1, 1, 9000, 3)])
def test_degenerate_shapes_get_some_tile(shape):
    assert min(tiles(shape, causal=True)) > 0


def test_no_prefill_length_compiles_after_the_first():
    require("cuda")
    misses = []
    for heads, length in ((2, 40), (400, 77), (200, 197), (16, 1370), (8, 2500)):
        arrays = qkv(1, heads, length, 48, dtype="float16")
        out = ag.attention(*arrays, causal=True, target="cuda")
        assert_close(out[:, :1], *(x[:, :1] for x in arrays), causal=True)
        misses.append(loading.load.cache_info().misses)
    assert np.ptp(misses) == 0


PAGED = ("cu_seqlens_q", "kv_lens", "page_table")


@pytest.mark.parametrize(
    ("arch", "takes", "shape", "family"),
    [
        ("sm_90", PAGED, (8, 32, 1, 9000), "decode_mma"),
        ("sm_90", PAGED, (300, 32, 1, 9000), "wgmma_scheduled"),
        ("sm_90", PAGED, (2, 32, 3000, 9000), "wgmma_scheduled"),
        ("sm_90", (), (1, 32, 40, 30_000), "wgmma_scheduled"),
        ("sm_90", (), (1, 8, 40, 5000), "wide_wgmma"),
        ("sm_90", ("mask",), (1, 8, 40, 5000), "wgmma_scheduled"),
        # Whole tiles would leave nearly half of the device idle.
        ("sm_90", (), (1, 72, 128, 30_000), "wgmma_scheduled"),
        ("sm_90", (), (1, 32, 3000, 30_000), "wgmma"),
        ("sm_90", (), (1, 32, 200, 200), "wgmma"),
        ("desktop", (), (1, 16, 32, 4096), "decode_subgroup"),
        ("desktop", (), (1, 16, 32, 32), "subgroup"),
        ("desktop", PAGED, (300, 32, 1, 9000), "decode_subgroup"),
        # A chunk of 512 among decodes has this mean, and needs the schedule.
        ("desktop", PAGED, (128, 32, 5, 9000), "subgroup"),
        # A padded length is the longest, so it hides no chunk.
        ("desktop", ("q_lens",), (128, 32, 16, 9000), "decode_subgroup"),
        ("desktop", ("q_lens",), (128, 32, 17, 9000), "subgroup"),
    ],
)
def test_few_rows_on_many_keys_get_a_kernel_that_splits_them(arch, takes, shape, family):
    spec = ag.Spec(head_dim=128, dtype="float16", layout="bshd", q_heads_per_kv=4, takes=takes)
    schedule = Defaults(spec, PRESETS[arch], ag.Schedule(), 132).for_shape(Shape(*shape))
    assert choose(spec, PRESETS[arch], schedule)[0].name == family
