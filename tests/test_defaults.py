"""What an untuned call runs, and that it is built once."""

import numpy as np
import pytest

import attngen as ag
from attngen.arch import PORTABLE, PRESETS
from attngen.call import Shape
from attngen.emission import stored
from attngen.families import choose
from attngen.kernel import loading
from attngen.selection import Defaults
from tests.backends import assert_close, qkv, require

HOPPER = PRESETS["sm_90"]


def tiles(shape, **fields):
    spec = ag.Spec(**dict(head_dim=64, dtype="bfloat16") | fields)
    _, plan = choose(spec, HOPPER, Defaults(spec, HOPPER, ag.Schedule(), 132).for_shape(shape))
    return plan.tile_q, plan.tile_kv


def test_short_rows_get_tiles_that_pad_them_less():
    assert tiles(Shape(64, 12, 197, 197)) == (128, 112)
    assert tiles(Shape(256, 12, 77, 77)) == (128, 80)


def test_few_rows_are_spread_over_the_device():
    assert tiles(Shape(1, 12, 197, 197))[0] == 64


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


class TestStoredPrograms:
    @pytest.fixture
    def builds(self, monkeypatch, tmp_path):
        monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path))
        calls, real = [], stored.build_program
        monkeypatch.setattr(stored, "build_program", lambda *a: calls.append(a) or real(*a))
        return calls

    def program(self, tile_kv=16, **fields):
        return stored.stored_program(ag.Spec(**fields), PORTABLE, ag.Schedule(tile_kv=tile_kv))

    def test_it_comes_back_whole(self, builds):
        first = self.program(rope=ag.Rope(style="half"))
        assert self.program(rope=ag.Rope(style="half")) == first
        assert len(builds) == 1

    def test_all_that_it_depends_on_makes_the_key(self, builds, monkeypatch):
        self.program()
        self.program(tile_kv=8)
        self.program(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < 3)
        self.program(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < 4)
        monkeypatch.setattr(stored, "_installation", list)
        self.program()
        assert len(builds) == 5

    def test_a_damaged_file_is_a_miss(self, builds, tmp_path):
        first = self.program()
        (path,) = tmp_path.glob("programs/*")
        path.write_bytes(path.read_bytes().replace(b"TILE_KV = 16", b"TILE_KV = 32"))
        assert self.program() == first
        assert len(builds) == 2
