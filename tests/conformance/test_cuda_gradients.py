"""More of the CUDA backward families than a CPU driver has time for with the WGSL one."""

from itertools import cycle

import numpy as np
import pytest

import attngen as ag
from attngen.api.backward import by_array
from attngen.conformance import specs
from attngen.conformance.cases import gradients
from attngen.conformance.gradient_checks import assert_gradients, expected_for
from attngen.oracle.backward_samples import upstream_for
from attngen.oracle.samples import Sample, make_sample
from tests.support.backends import qkv, require, require_subject

SIZES = [(512, 512, "bfloat16"), (256, 256, "float32"), (1, 1, "float16"), (3, 300, "float32")]
UNPAGED = {name: fields for name, fields in specs.ALL.items() if name not in specs.PAGED}
GENERAL = {name: fields | {"dtype": "float32"} for name, fields in UNPAGED.items()}
GENERAL |= {
    f"{a} by {b}": dict(head_dim=a, v_head_dim=b, dtype=x, causal=True) for a, b, x in SIZES
}
WIDTHS = [(8, 8), (80, 80), (96, 96), (160, 160), (192, 128), (64, 256), (128, 56), (200, 224)]
HALVES = UNPAGED | {f"{a} by {b}": dict(head_dim=a, v_head_dim=b, causal=True) for a, b in WIDTHS}
HALVES = {
    name: {"dtype": dtype} | fields
    for (name, fields), dtype in zip(HALVES.items(), cycle(("float16", "bfloat16")), strict=False)
}
EACH_LOOP = {
    "groups": gradients.HALVES["causal groups"],
    "small": dict(head_dim=64, dtype="float16"),
    "wide": dict(head_dim=256, dtype="bfloat16", window=(200, 0)),
    "documents": dict(specs.CUSTOM["documents"], head_dim=80, dtype="bfloat16", dropout=0.1),
    "packed table": dict(specs.CUSTOM["alibi from a table"] | specs.PACKED, dtype="float16"),
}


@pytest.mark.parametrize("name", GENERAL)
def test_general(name):
    gradients.variant(require_subject("cuda"), GENERAL[name])


@pytest.mark.parametrize("name", HALVES)
def test_tensor_cores(name):
    gradients.halves(require_subject("cuda"), HALVES[name])


@pytest.mark.parametrize("name", EACH_LOOP)
@pytest.mark.parametrize(("arch", "feature"), [("sm_80", "mma"), ("sm_90", "wgmma")])
def test_each_loop(arch, feature, name):
    require("cuda", [feature])
    gradients.halves(require_subject("cuda"), EACH_LOOP[name], arch)


def with_holes(b, h, q_idx, kv_idx):
    return (q_idx % 128 != 2) & (kv_idx % 128 != 3)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_wgmma_items(dim):
    """More of them than blocks, some with no steps or none at all, and NaN that no pair sees."""
    require("cuda", ["wgmma"])
    subject = require_subject("cuda")
    kernel = ag.compile(ag.Spec(head_dim=dim, dtype="float16", mask_mod=with_holes), target="cuda")
    q, k, v = qkv(1, 2, 260, dim, dtype="float16")
    q[:, :, 130, 5], k[:, :, 131, 7], v[:, :, 3, 2] = np.nan, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_gradients(subject, kernel, Sample(q, k, v, {}))
    spec = ag.Spec(head_dim=dim, dtype="float16", causal=True, takes=("kv_lens",))
    kernel = ag.compile(spec, target="cuda")
    for q_len, kv_len, batch in ((0, 7, 2), (5, 0, 2), (70, 140, 48)):
        sample = make_sample(spec, q_len=q_len, kv_len=kv_len, batch=batch, kv_heads=2)
        assert_gradients(subject, kernel, sample)


def test_wild_offsets_reach_nothing_outside():
    """The forward call reports them. Here the rows that they do not concern must stay right."""
    subject = require_subject("cuda")
    q, k, v = qkv(150, 2, 80, dtype="float16")
    options = dict(layout="bshd", causal=True, target="cuda", cu_seqlens_kv=[0, 20, 99, 150])
    state = ag.attention_state(q, k, v, **options, cu_seqlens_q=[0, 20, 70, 150])
    tame = ag.attention_backward(q, k, v, state, q, **options, cu_seqlens_q=[0, 20, 70, 150])
    for offsets in ([0, 20, 2**31 - 1, 151], [0, 20, 140, 30]):
        wild = subject.unseen(np.array(offsets, np.int32))
        found = ag.attention_backward(q, k, v, state, q, **options, cu_seqlens_q=wild)
        np.testing.assert_array_equal(np.asarray(found.k)[:20], tame.k[:20])


@pytest.mark.parametrize("seed", range(2, 14))
def test_drawn(seed):
    gradients.drawn(require_subject("cuda"), seed)


@pytest.mark.parametrize(
    ("tile_kv", "tile_q", "threads", "stages", "batch"),
    [
        (128, 64, 256, 1, 1),
        (128, 32, 128, 2, 1),
        (64, 64, 256, 1, 1),
        (64, 32, 256, 2, 1),
        (32, 32, 128, 1, 1),
        # Enough blocks for each to take all the query heads of its group.
        (32, 32, 128, 2, 140),
    ],
)
def test_schedule(tile_kv, tile_q, threads, stages, batch):
    require("cuda", ["mma"])
    fields = dict(causal=True, q_heads_per_kv=3, head_dim=32, dtype="bfloat16")
    spec = ag.Spec(**fields)
    sample = make_sample(spec, batch=batch, q_len=270 if batch == 1 else 40, kv_len=150)
    arrays, options = (sample.q, sample.k, sample.v), dict(causal=True, target="cuda")
    state = ag.attention_state(*arrays, **options)
    upstream = upstream_for(spec, *state)
    expected = expected_for(spec, sample, upstream)
    options["schedule"] = ag.Schedule(
        family="backward_mma", tile_kv=tile_kv, tile_q=tile_q, threads=threads, stages=stages
    )
    for fixed in (False, True):
        found = ag.attention_backward(*arrays, state, **upstream, **options, deterministic=fixed)
        assert max(expected.shares_used(by_array(found)).values()) <= 1
