"""Specs with functions, copied and sent to other processes."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import attngen as ag
from attngen.expr.trace import MAX_DEPTH
from tests.support.backends import assert_close, qkv

ARRAYS = qkv(2, 12, 8)
TABLES = {"ids": np.arange(12) // 5}


def with_closures(slope):
    return ag.Spec(
        head_dim=8,
        mask_mod=lambda b, h, q_idx, kv_idx, *, ids: ids[q_idx] == ids[kv_idx],
        score_mod=lambda score, b, h, q_idx, kv_idx: score - slope * abs(q_idx - kv_idx) // (h + 1),
        inputs={"ids": ag.Input("int32", 1)},
        rope=ag.Rope(style="half", scaling=ag.scaling.Linear(2)),
    )


def deepest(score, b, h, q_idx, kv_idx):
    for _ in range(MAX_DEPTH - 1):
        score = np.tanh(score)
    return score


def options_of(spec):
    return dict(mask_mod=spec.mask_mod, score_mod=spec.score_mod, rope=spec.rope, inputs=TABLES)


def results(spec):
    out = ag.compile(spec, target="wgsl")(*ARRAYS, inputs=TABLES)
    return spec, out, ag.reference(*ARRAYS, **options_of(spec))


@pytest.mark.parametrize("again", [copy.deepcopy, lambda spec: pickle.loads(pickle.dumps(spec))])
@pytest.mark.parametrize(
    "spec",
    [with_closures(0.3), ag.Spec(score_mod=deepest), ag.Spec(score_mod=ag.variants.alibi(4))],
)
def test_a_copy_is_equal(spec, again):
    assert again(spec) == spec
    assert hash(again(spec)) == hash(spec)
    assert again(spec).to_json() == spec.to_json()


def test_a_spawned_process_computes_the_same():
    spec = with_closures(0.3)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        returned, out, expected = pool.submit(results, spec).result()
    assert returned == spec
    assert_close(out, *ARRAYS, **options_of(spec))
    np.testing.assert_array_equal(expected, ag.reference(*ARRAYS, **options_of(spec)))
