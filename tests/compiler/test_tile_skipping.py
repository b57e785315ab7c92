"""Which tiles a kernel visits, and how it finds them."""

import numpy as np
import pytest

import attngen as ag
from attngen import variants
from attngen.api.attending import describe
from attngen.compiler.lowering import lower
from attngen.dispatch.schedules import Defaults
from attngen.expr.node import TRUE
from attngen.oracle.tile_map import FULL, PARTIAL, SKIPPED, tile_map
from attngen.program.arch import PRESETS
from attngen.program.schedule import Shape

# A kernel jumps from tile to tile of these, so its time follows the visible tiles alone.
SOLVED = {
    "causal": dict(causal=True),
    "window": dict(window=(200, 70)),
    "window as a function": dict(mask_mod=lambda b, h, q, kv: (q >= kv) & (q - kv < 300)),
    "distance": dict(mask_mod=lambda b, h, q, kv: abs(q - kv) <= 100),
    "negation": dict(mask_mod=lambda b, h, q, kv: ~((kv > q) | (3 * kv < q))),
    "prefix": dict(mask_mod=variants.prefix_lm(200)),
    "chunks": dict(mask_mod=variants.chunks(192)),
}
OTHERS = {
    "sink window": dict(mask_mod=variants.sink_window(sink_tokens=4, left=300)),
    "stripes": dict(mask_mod=lambda b, h, q, kv: kv // 128 % 2 == 0),
    "prefix from a table": dict(mask_mod=variants.prefix_lm(), inputs={"prefix_lens": [200]}),
    "documents": dict(
        mask_mod=variants.documents(), inputs={"document_ids": np.arange(1024) // 300}
    ),
}


def mapped(length=1024, **options):
    x = np.zeros((1, length, 1), np.float32)
    return tile_map(*describe(x, x, x, options), (64, 64), (length // 64, length // 64))


@pytest.mark.parametrize("name", SOLVED | OTHERS)
def test_hidden_tiles_are_skipped_and_full_ones_run_no_mask(name):
    found = mapped(**(SOLVED | OTHERS)[name])
    wanted = np.select([found.shares == 0, found.shares == 1], [SKIPPED, FULL], PARTIAL)
    np.testing.assert_array_equal(found.kinds, wanted)
    assert {SKIPPED, FULL} <= set(wanted.flat)


@pytest.mark.parametrize("name", SOLVED)
def test_linear_masks_need_no_search_and_no_summary(name):
    bounds = lower(ag.Spec(**SOLVED[name])).bounds
    assert bounds.somewhere is TRUE
    assert not bounds.opaque


def test_sink_tokens_do_not_drag_in_the_tiles_between():
    found = mapped(4096, mask_mod=variants.sink_window(sink_tokens=4, left=511))
    assert np.count_nonzero(found.kinds) == 595


def test_only_masks_that_read_tables_by_position_get_a_summary_pass():
    def passes(**fields):
        return [launch["entry"] for launch in ag.emit(ag.Spec(**fields)).manifest["passes"]]

    table = ag.Input("int32", 1)
    assert passes(mask_mod=variants.prefix_lm(), inputs={"prefix_lens": table}) == ["attention"]
    assert passes(takes=("mask",)) == ["summarise_mask", "attention"]
    documents = dict(mask_mod=variants.documents(), inputs={"document_ids": table})
    assert passes(**documents) == ["measure_keys", "summarise_mask", "attention"]
    assert passes(**documents, window=(16, 0)) == ["summarise_mask", "attention"]


@pytest.mark.parametrize(
    ("size", "tiles"), [((128, 128), (128, 128)), ((64, 192), (64, 64)), ((100, 100), (128, 128))]
)
def test_tiles_lie_within_large_blocks(size, tiles):
    def table(b, h, q_idx, kv_idx, *, keep):
        return keep[q_idx // size[0], kv_idx // size[1]]

    for fields in (
        dict(block_size=size),
        dict(mask_mod=table, inputs={"keep": ag.Input("bool", 2)}),
    ):
        spec = ag.Spec(head_dim=128, dtype="bfloat16", **fields)
        chosen = ag.emit(spec, arch="sm_90").manifest["schedule"]
        assert (chosen["family"], chosen["tile_q"], chosen["tile_kv"]) == ("wgmma", *tiles)


@pytest.mark.parametrize(("size", "gathers"), [((1, 1), True), ((1, 64), True), ((64, 64), False)])
def test_small_blocks_are_gathered_at_any_length(size, gathers):
    defaults = Defaults(ag.Spec(block_size=size), PRESETS["sm_90"], ag.Schedule(), 132)
    assert defaults.for_shape(Shape(1, 8, 1, 2**17)).decode
    assert bool(defaults.for_shape(Shape(1, 8, 2**17, 2**17)).decode) == gathers


def test_rows_and_columns_read_their_tables_outside_the_inner_loop():
    spec = ag.Spec(
        mask_mod=variants.documents(),
        score_mod=lambda s, b, h, q, kv, *, slopes: s + np.exp(slopes[h]) * (kv - q),
        inputs={"document_ids": ag.Input("int32", 1), "slopes": ag.Input("float32", 1)},
    )
    source = ag.emit(spec).source
    per_pair = source[source.index("fn is_visible") : source.index("fn masked")]
    assert "read_in_slopes" in source
    assert "read_" not in per_pair
    assert "exp(" not in per_pair
