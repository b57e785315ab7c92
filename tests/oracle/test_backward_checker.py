"""The gradients' oracle and tolerance: they must catch wrong gradients."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from attngen.api import backward as api
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.compiler.programs.backward import build_backward_program
from attngen.conformance.specs import table_alibi
from attngen.dispatch import loading
from attngen.oracle import attention as forward
from attngen.oracle import backward as oracle
from attngen.oracle.backward_tolerance import expect_gradients
from attngen.runtime.launch import Launcher
from tests.support.backends import normal, qkv

OPTIONS = dict(causal=True, softcap=2, sinks=np.float32([1, 2]), bias=normal(100, 100))
OPTIONS |= dict(score_mod=table_alibi, inputs={"slopes": np.float32([0.01, 0.02])})


def without_a_tile(step, slope, lookups):
    kept = np.ones((100, 100))
    kept[64:96, :32] = 0
    block = replace(step.block, weights=step.block.weights * kept)
    return replace(step, block=block, grad_scores=step.grad_scores * kept), slope, lookups


def without_delta(step, slope, lookups):
    grad_scores = step.block.weights * step.grad_weights
    return replace(step, grad_scores=grad_scores, delta=0 * step.delta), slope, lookups


def without_the_caps_slope(step, slope, lookups):
    return step, np.full_like(slope, step.block.scale), lookups


def with_a_tables_slope_off(step, slope, lookups):
    return step, slope, [(name, places, 1.5 * x) for name, places, x in lookups]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("fault", "shown_in"),
    [
        (lambda *parts: parts, ""),
        (without_a_tile, "q k v bias in_slopes"),
        (without_delta, "q k bias sinks in_slopes"),
        (without_the_caps_slope, "q k"),
        (with_a_tables_slope_off, "bias in_slopes"),
    ],
)
def test_faults_show_in_each_gradient_that_they_touch(fault, shown_in, dtype):
    arrays = *qkv(1, 2, 100, 16, dtype=dtype), normal(1, 2, 100, 16, dtype=dtype, seed=3)
    call = api.describe_backward(*arrays, wrt=("bias", "sinks", "slopes"), **OPTIONS)
    totals = oracle.Totals(call)
    for step in oracle.steps(call):
        parts = fault(step, *oracle.score_slopes(call, step.block))
        totals.add(step.block, oracle.shares_of(*parts))
    shares = expect_gradients(call).shares_used(totals.arrays)
    # In bfloat16, the rounded output moves a sum over a whole head by more than one tile does.
    unseen = {"in_slopes"} if (fault, dtype) == (without_a_tile, "bfloat16") else set()
    assert {name for name, x in shares.items() if x > 1} == set(shown_in.split()) - unseen, shares


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_a_pairs_gradient_may_underflow(dtype):
    """Exact arithmetic, but for holding that number as a kernel does: in the type, or flushed."""
    q, k, v = qkv(8, 2, 1, 4, dtype=dtype, keys=(8, 2, 2000))
    q, k = ((4 * x).astype(v.dtype) for x in (q, k))
    call = api.describe_backward(q, k, v, normal(8, 2, 1, 4, dtype=dtype, seed=3))
    totals = oracle.Totals(call)
    for step in oracle.steps(call):
        held = step.grad_scores.astype(q.dtype).astype(np.float64)
        held[np.abs(held) * step.block.scale < 2.0**-126] = 0
        slopes = oracle.score_slopes(call, step.block)
        totals.add(step.block, oracle.shares_of(replace(step, grad_scores=held), *slopes))
    assert max(expect_gradients(call).shares_used(totals.arrays).values()) <= 1


@pytest.mark.wide
def test_faults_planted_in_a_kernel_are_caught(monkeypatch):
    """One kernel holds them all, since each takes seconds to compile. The scale picks one."""
    faults = {
        "unmasked, is_visible(": "unmasked, "
        "!(p.scale == 0.125 && row / 32 == 2 && kv_idx < 32) && is_visible(",
        "(dots.y - of_row.y)": "(dots.y - select(of_row.y, 0.0, p.scale == 0.25))",
        "grad_score * score.y": "grad_score * select(score.y, p.scale, p.scale == 0.375)",
    }

    def load(build, site, **arguments):
        program = build_backward_program(arch=site.arch, **arguments)
        source = program.source
        for right, wrong in faults.items():
            assert right in source
            source = source.replace(right, wrong)
        return Launcher(ag.Program(source, program.manifest), site.device)

    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(loading, "load_together", loading.load_together.__wrapped__)
    q, k, v = qkv(1, 2, 100, 16, dtype="bfloat16")
    for scale in (0.125, 0.25, 0.375, 0.5):
        options = dict(causal=True, softcap=2, scale=scale, target="wgsl")
        call = api.describe_backward(q, k, v, v, **options)
        out, lse = forward.solve(call.spec, call.call)
        found = ag.attention_backward(q, k, v, (out.astype(q.dtype), lse), v, **options)
        shares = expect_gradients(call).shares_used(api.by_array(found))
        assert (max(shares.values()) <= 1) == (scale == 0.5), shares


def test_reference_backward_by_hand():
    """The weights are 1/4 and 3/4, so the output is 5, and the scores' gradients are 3/4, -3/4."""
    q, k, v = np.ones((1, 1, 1)), np.log([[[1.0], [3.0]]]), np.array([[[8.0], [4.0]]])
    found = ag.reference_backward(q, k, v, np.ones((1, 1, 1)), wrt=["bias"], bias=np.zeros(2))
    np.testing.assert_allclose(found.v.ravel(), [0.25, 0.75])
    np.testing.assert_allclose([found.k.ravel(), found.bias], [[0.75, -0.75]] * 2)
    np.testing.assert_allclose(found.q, -0.75 * np.log(3))
    through_lse = ag.reference_backward(q, k, v, 0 * q, grad_lse=np.ones((1, 1)))
    np.testing.assert_allclose(through_lse.k.ravel(), [0.25, 0.75])
