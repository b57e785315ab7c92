"""The oracle and the tolerance: they must catch a wrong kernel, and stay within their memory."""

import tracemalloc

import numpy as np
import pytest

import attngen as ag
from tests.support.backends import assert_close, assert_verified, qkv
from tests.support.substitutes import substitute

FAULTS = {
    "window off by one": ("q_idx - 40", "q_idx - 41"),
    "last tile dropped": (
        "while (kv_first < tile.kv_len)",
        "while (kv_first + TILE_KV < tile.kv_len)",
    ),
    "wrong KV head": ("h / Q_HEADS_PER_KV", "h % 2"),
    "nothing written": ("if (row >= tile.rows", "if (row >= 0"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(monkeypatch, fault, dtype):
    spec = ag.Spec(head_dim=16, dtype=dtype, window=(40, 0), q_heads_per_kv=2)
    program = ag.emit(spec)
    assert FAULTS[fault][0] in program.source
    broken = ag.Program(program.source.replace(*FAULTS[fault]), program.manifest)
    substitute(monkeypatch, lambda *_: broken)
    report = ag.verify(ag.compile(spec, target="wgsl"))
    assert not report.ok
    assert "FAIL" in str(report)


def test_reference_by_hand():
    q, k, v = (
        np.array([[[1.0]]]),
        np.log([[[1.0], [3.0], [5.0]]]),
        np.array([[[8.0], [4.0], [9.0]]]),
    )
    np.testing.assert_allclose(ag.reference(q, k, v), (8 + 12 + 45) / 9)
    np.testing.assert_allclose(ag.reference(q, k, v, causal=True, q_offset=1), (8 + 12) / 4)
    np.testing.assert_allclose(ag.reference(q, k, v, kv_lens=[2], sinks=[np.log(6)]), 2, 1e-6)


def test_order_of_scale_softcap_bias_and_score_mod():
    q, k, v = np.array([[[2.0]]]), np.array([[[3.0], [0.0]]]), np.array([[[1.0], [0.0]]])
    options = dict(scale=0.5, softcap=2, bias=[0.25, 0], score_mod=lambda s, b, h, q, kv: s * s)
    score = (2 * np.tanh(1.5) + 0.25) ** 2
    np.testing.assert_allclose(ag.reference(q, k, v, **options), 1 / (1 + np.exp(-score)))


def test_16k_tokens_take_far_less_than_2_gb():
    q = np.ones((1, 16384, 16), np.float32)
    tracemalloc.start()
    out = ag.reference(q, q, q, causal=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(out, 1)
    assert peak < 2**28


@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_a_huge_bias_does_not_widen_the_tolerance(huge):
    q, k, v = qkv(1, 64, 16)
    bias = np.where(np.tri(64), 0, huge)
    assert_close(ag.reference(q, k, v, causal=True), q, k, v, bias=bias)
    with pytest.raises(AssertionError, match="times the tolerance"):
        assert_close(ag.reference(q, k, v), q, k, v, bias=bias, tight=False)


def test_verify_reaches_later_heads(monkeypatch):
    wrong = ag.emit(ag.Spec(head_dim=8, score_mod=ag.variants.alibi(8)))
    substitute(monkeypatch, lambda *_: wrong)
    assert not ag.verify(
        ag.compile(ag.Spec(head_dim=8, score_mod=ag.variants.alibi(12)), target="wgsl")
    )


def test_verify_takes_tables_that_were_made_for_a_small_call():
    def same_document(b, h, q_idx, kv_idx, *, ids):
        return ids[b, q_idx] == ids[b, kv_idx]

    spec = ag.Spec(
        head_dim=4, causal=True, mask_mod=same_document, inputs={"ids": ag.Input("int32", 2)}
    )
    assert ag.verify(ag.compile(spec), inputs={"ids": [[0, 0, 1, 2]]}).ok


def test_verify_keeps_logarithms_of_positions_defined():
    spec = ag.Spec(head_dim=8, score_mod=lambda s, b, h, q_idx, kv_idx: s * np.log(q_idx + 1))
    assert_verified(ag.compile(spec, target="wgsl"))
