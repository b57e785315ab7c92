"""The default schedules of other chips, run on the GPU at hand."""

import pytest

import attngen as ag
from attngen.program.arch import PRESETS
from tests.support.backends import assert_sample, assert_verified, require

SPECS = {
    "d64": dict(head_dim=64, dtype="float16"),
    "d128 grouped": dict(head_dim=128, dtype="bfloat16", causal=True, q_heads_per_kv=4),
    "d128 RoPE": dict(head_dim=128, dtype="float16", causal=True, rope=ag.Rope(style="half")),
    "d256 window": dict(head_dim=256, dtype="float16", window=(70, 0), takes=("kv_lens",)),
    "d96 float32": dict(head_dim=96, causal=True),
}


@pytest.mark.parametrize("fields", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize("arch", [name for name in PRESETS if name.startswith("sm_")])
def test_a_presets_default_schedules(arch, fields):
    require("cuda", PRESETS[arch].features)
    assert_verified(ag.compile(ag.Spec(**fields), arch=arch))


@pytest.mark.parametrize("fields", list(SPECS.values())[:4], ids=list(SPECS)[:4])
def test_many_short_sequences_are_decoded(fields):
    require("cuda", ["mma"])
    kernel = ag.compile(ag.Spec(**fields), target="cuda")
    for q_len, kv_len in ((1, 40), (11, 250)):
        assert_sample(kernel, q_len=q_len, kv_len=kv_len, batch=50, kv_heads=3)
