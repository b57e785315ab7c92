"""The tolerance's further terms: correct arithmetic needs each, and a small fault still shows."""

import numpy as np
import pytest

import attngen as ag
from attngen.api.attending import describe
from attngen.conformance.specs import HALF
from attngen.oracle import tolerance
from tests.support.backends import normal
from tests.support.simulation import simulate

# A call's keys, type, size of q and k, and options; then the name and the value that drop its term.
TERMS = {
    "a sink far above the scores": (
        (2, "float32", 0.05, dict(sinks=np.linspace(20, 31, 20))),
        ("_sink_lead", lambda *_: 0),
    ),
    "a score_mod that magnifies RoPE's rounding": (
        (20, "float16", 4, dict(rope=HALF, score_mod=lambda score, *_: 5 * score)),
        ("_score_gain", lambda *_: 1),
    ),
    "RoPE's rounding in the lse of few keys": (
        (2, "float16", 4, dict(rope=HALF, sinks=np.zeros(20))),
        ("_LSE_SPREAD", 1),
    ),
}


def call_of(keys, dtype, size, options):
    q, k = normal(20, 1000, 64, dtype=dtype), normal(20, keys, 64, dtype=dtype, seed=1)
    return (size * q, size * k, normal(20, keys, 64, dtype=dtype, seed=2)), options


@pytest.mark.parametrize("name", TERMS)
def test_correct_arithmetic_needs_the_term(name, monkeypatch):
    qkv, options = call_of(*TERMS[name][0])
    spec, call = describe(*qkv, options)
    results = simulate(spec, call)
    assert tolerance.expect(spec, call, tight=True).share_used(*results) < 0.7
    monkeypatch.setattr(tolerance, *TERMS[name][1])
    assert tolerance.expect(spec, call, tight=True).share_used(*results) > 1


@pytest.mark.parametrize("name", TERMS)
def test_a_scale_that_is_one_percent_off_still_fails(name):
    qkv, options = call_of(*TERMS[name][0])
    expected = tolerance.expect(*describe(*qkv, options), tight=True)
    assert expected.share_used(*simulate(*describe(*qkv, options | dict(scale=1.01 / 8)))) > 1


def test_a_jump_in_a_score_mod_does_not_widen_the_tolerance():
    q, v = np.ones((1, 1, 2), np.float16), np.float16([[[1, 1], [3, 3]]])
    k = np.float16([[[1, -1], [1, 1]]])
    options = dict(rope=HALF, q_positions=[0], kv_positions=[0, 0])
    options["score_mod"] = lambda score, *_: score + (score > 0)
    expected = tolerance.expect(*describe(q, k, v, options), tight=True)
    assert expected.share_used(1.02 * ag.reference(q, k, v, **options)) > 1
