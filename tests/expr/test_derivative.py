"""The compiler's derivative against the oracle's, which shares no rule with it."""

import numpy as np
import pytest

import attngen as ag
from attngen.conformance.random_functions import INPUTS, TABLES, random_function
from attngen.expr.derivative import RULES, derivative
from attngen.expr.evaluate import evaluate
from attngen.expr.node import COMPARISONS, SCORE, SIGNATURES, apply, var, walk
from attngen.expr.numbers import as_numbers, as_table
from attngen.oracle.slopes import slopes_of

# `where` chooses among slopes, and the others give no float.
FLOAT_OPERATIONS = sorted(
    {op for op, (_, types) in SIGNATURES.items() if "float" in types}
    - {"where", "to_int", *COMPARISONS}
)
PLACE = dict(b=1, h=2, q_idx=np.arange(9)[:, None], kv_idx=np.arange(11))


def test_every_float_operation_has_a_rule():
    assert set(FLOAT_OPERATIONS) <= RULES.keys()


def test_an_operation_without_a_rule_is_refused_by_name(monkeypatch):
    monkeypatch.delitem(RULES, "exp")
    with pytest.raises(ag.UnsupportedError, match="no derivative for `exp`"):
        derivative(apply("exp", SCORE), SCORE)


def test_a_value_may_borrow_its_slope():
    node = apply("sloped", SCORE * 2.0, SCORE * 3.0)
    assert [evaluate(x, dict(score=5.0), {}) for x in (node, derivative(node, SCORE))] == [10, 3]


@pytest.mark.parametrize("op", [op for op in FLOAT_OPERATIONS if op != "sloped"])
def test_each_rule_against_differences(op):
    names = "ab"[: SIGNATURES[op][0]]
    node = apply(op, *(var(name, "float") for name in names))
    point = dict(a=np.array([0.3, 1.7, 4.6]), b=np.array([1.1, 0.4, -2.2]))
    for name in names:
        above, below = (evaluate(node, point | {name: point[name] + x}, {}) for x in (1e-6, -1e-6))
        slope = evaluate(derivative(node, var(name, "float")), point, {})
        np.testing.assert_allclose(slope + np.zeros(3), (above - below) / 2e-6, atol=1e-7)


def both_slopes(function, scores):
    """Along the score, and along each element of `weights`: the compiler's, and the oracle's."""
    traced = ag.Spec(score_mod=function, inputs=INPUTS).score_mod
    tables = {name: as_table(table) for name, table in TABLES.items()}
    variables = {name: as_numbers(x) for name, x in (dict(score=scores) | PLACE).items()}
    zeros, ours, theirs = np.zeros((9, 11)), np.zeros(9), np.zeros(9)

    def value(node):
        return np.asarray(evaluate(node, variables, tables)) + zeros

    for node in walk(traced.node):
        if node.op == "lookup" and node.value == "weights":
            places = as_table(np.arange(9))[value(node.args[0]).astype(int)]
            np.add.at(ours, places, value(derivative(traced.node, node)))
    slope, lookups = slopes_of(traced, list(variables.values()), tables, {"weights": (9,)})
    for _, places, slopes in lookups:
        np.add.at(theirs, (places + zeros).astype(int), slopes + zeros)
    return (value(derivative(traced.node, SCORE)), ours), (slope + zeros, theirs)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_functions(first):
    scores = np.random.default_rng(first).standard_normal((9, 11))
    for seed in range(first, first + 40):
        source = random_function(seed, "F").__doc__
        for leaf, other in (
            ("(h * 0.3)", "score"),
            ("(kv_idx % 5 * 0.7)", "(score * weights[kv_idx])"),
        ):
            source = source.replace(leaf, other)
        function = eval(source, {"np": np, "erf": ag.variants.erf})
        for ours, theirs in zip(*both_slopes(function, scores), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10, err_msg=source)


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (lambda s: np.where(s > 0, np.log(s), s), [1, 1, 0.25]),
        (lambda s: np.sqrt(np.maximum(s - 3, 0)), [0, 0, 0.5]),
        (lambda s: np.maximum(s, 0) + abs(s), [-1, 0.5, 2]),
        (lambda s: s**5 + np.floor(s), [5, 0, 1280]),
    ],
)
def test_corners_and_branches_that_are_not_finite(function, slopes):
    scores = np.resize([-1.0, 0, 4], (9, 11))
    for found, _ in both_slopes(lambda score, b, h, q_idx, kv_idx: function(score), scores):
        np.testing.assert_allclose(found[0, :3], slopes, atol=1e-12)
