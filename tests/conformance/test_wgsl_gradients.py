"""Each WGSL backward family. The conformance cases reach only the one that the device prefers."""

import pytest

import attngen as ag
from attngen.api.backward import by_array
from attngen.conformance import specs
from attngen.conformance.cases import gradients
from attngen.conformance.gradient_checks import expected_for
from attngen.oracle.backward_samples import upstream_for
from attngen.oracle.samples import make_sample
from tests.support.backends import require_subject

pytestmark = pytest.mark.wide

PORTABLE = {
    "everything": gradients.HALVES["everything"],
    "packed rope": specs.ROTARY["packed rope with everything"],
    "groups": dict(head_dim=64, causal=True, q_heads_per_kv=2),
    "one column": dict(head_dim=1, dtype="float16"),
    "wide values": dict(head_dim=3, v_head_dim=512, dtype="bfloat16", window=(40, 0)),
}


@pytest.mark.parametrize("name", PORTABLE)
def test_within_the_default_limits(name):
    gradients.variant(require_subject("wgsl-tiled"), PORTABLE[name])


@pytest.mark.parametrize(
    "case", [gradients.keys_that_no_row_sees, gradients.rows_that_a_huge_bias_covers]
)
def test_hard_values_within_the_default_limits(case):
    case(require_subject("wgsl-tiled"), "float16")


@pytest.mark.parametrize(
    ("family", "knobs"),
    [
        ("tiled", dict(lanes=8, tile_kv=32, tile_q=6, stages=1)),
        ("subgroup", dict(threads=64, tile_q=8, stages=4)),
    ],
)
def test_schedules(family, knobs):
    subject = require_subject(f"wgsl-{family}")
    spec = ag.Spec(head_dim=24, causal=True)
    sample = make_sample(spec, q_len=70, kv_len=100)
    arrays, options = (sample.q, sample.k, sample.v), dict(causal=True, target="wgsl")
    state = ag.attention_state(*arrays, **options)
    upstream = upstream_for(spec, *state)
    schedule = ag.Schedule(family=f"backward_{family}", **knobs)
    found = ag.attention_backward(
        *arrays, state, **upstream, **options, arch=subject.arch, schedule=schedule
    )
    assert max(expected_for(spec, sample, upstream).shares_used(by_array(found)).values()) <= 1
