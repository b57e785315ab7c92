"""Rows of tables, traced and as the oracle sees them, against numpy on one pair at a time."""

import numpy as np
import pytest

import attngen as ag
from attngen.expr.evaluate import evaluate
from attngen.expr.numbers import as_numbers, as_table

POINTS = np.random.default_rng(0).integers(-8, 8, (5, 4)) / 4
INPUTS = {"x": ag.Input("float32", 2)}


def score_mod_of(expression):
    return eval(f"lambda s, b, h, q, k, *, x: s + {expression}", {"np": np, "ag": ag})


@pytest.mark.parametrize(
    "expression",
    [
        "np.linalg.norm(x[q, :4] - x[k, :4])",
        "np.linalg.norm(x[q][1:4:2], 1) + np.linalg.norm(x[k, :3].astype(int), axis=-1)",
        "sum(np.linalg.vector_norm(x[k, :4], ord=n) for n in (0, 0.5, 3, np.inf, -np.inf))",
        "x[q, :2] @ x[k, 2:4] + np.dot(x[q, :3], k * x[k, :3] / (q + 1))",
        "np.sum(np.where(q > k, x[q, :4], 1 - x[k, :4]) ** 2) + (x[q, :4] > x[k, 0]).sum(-1)",
        "np.cos(np.maximum(q, x[k, :4]))[1:][-1] + sum(np.clip(x[k, :2], 0, q)) + len(x[q, :3])",
        "(q < x[k, :4]).sum() + ag.variants.erf(-abs(x[k, :2]))[0]",
    ],
)
def test_a_row_means_what_it_does_in_numpy(expression):
    function, (q, k) = score_mod_of(expression), np.ix_(range(5), range(5))
    wanted = [[function(0.0, 0, 0, i, j, x=POINTS) for j in range(5)] for i in range(5)]
    stored = ag.Spec.from_json(ag.Spec(score_mod=function, inputs=INPUTS).to_json())
    traced = evaluate(stored.score_mod.node, dict(score=0.0, q_idx=q, kv_idx=k), {"x": POINTS})
    called = function(0.0, 0, 0, as_numbers(q), as_numbers(k), x=as_table(POINTS))
    for found in (traced, called):
        np.testing.assert_allclose(np.broadcast_to(found, (5, 5)), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.linalg.norm(x[q])", r"table\[i, :3\]"),
        ("np.linalg.norm(x[q] - x[k])", "a slice with an end"),
        ("x[q, :].sum()", "constant end"),
        ("x[q, :k].sum()", "constant end"),
        ("x[q, -2:4].sum()", "negative"),
        ("x[:2, q].sum()", "only the last axis"),
        ("x[:2][q]", "only the last axis"),
        ("x[q, :600].sum()", "1 to 512"),
        ("x[q, :2]", "Reduce it"),
        ("x[q, :2] @ x[k, :3]", r"lengths \[2, 3\]"),
        ("x[q, :2].sum(1)", "no axis 1"),
        ("np.cumsum(x[q, :2])[0]", "np.cumsum does not take a row"),
        ("np.linalg.norm(x[q, :2], 'fro')", "order must be a constant number"),
    ],
)
def test_what_a_row_cannot_do_is_named(expression, message):
    with pytest.raises(ag.InputError, match=message):
        ag.Spec(score_mod=score_mod_of(expression), inputs=INPUTS)


def test_a_table_narrower_than_its_row_is_refused():
    q = np.zeros((1, 5, 8), np.float32)
    with pytest.raises(ag.InputError, match="axis 1 is too short: it needs 5 entries"):
        ag.attention(q, q, q, score_mod=score_mod_of("x[k, :5].sum()"), inputs={"x": POINTS})


def test_a_sine_is_not_taken_to_peak_at_the_ends_of_its_range():
    q = np.zeros((1, 4, 8), np.float32)
    with pytest.raises(ag.UnsupportedError, match="overflows 32 bits"):
        ag.attention(q, q, q, mask_mod=lambda b, h, i, j: (np.sin(j) * 3e9).astype(int) > 0)


def test_angles_that_float32_would_spoil_are_refused():
    q = np.zeros((1, 5, 8), np.float32)
    with pytest.raises(ag.InputError, match="32-bit floats"):
        ag.attention(q, q, q, score_mod=score_mod_of("np.sin(x[k, 0])"), inputs={"x": POINTS + 1e9})
