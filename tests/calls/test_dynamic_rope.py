"""Dynamic RoPE is plain RoPE up to its length, and is refused beyond."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.calls.against_spec import check_values
from attngen.calls.attention import read_call
from attngen.program.formula import evaluate

PLAIN = ag.Rope(style="half")
ROPE = replace(PLAIN, scaling=ag.scaling.Dynamic(20))
SPEC = ag.Spec(head_dim=8, causal=True, rope=ROPE)


def arrays(q_len, kv_len):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, 1, n, 8), np.float32) for n in (q_len, kv_len, kv_len)]


def refused():
    return pytest.raises(ag.UnsupportedError, match="beyond 20 positions")


@pytest.mark.parametrize("on_device", [False, True])
def test_a_growing_cache_is_refused_at_the_first_position_too_many(on_device, target):
    kernel = ag.compile(SPEC, target=target)
    move = (lambda x: ag.to_device(x, target=target)) if on_device else (lambda x: x)
    for length in (18, 19, 20):
        want = ag.reference(*arrays(1, length), causal=True, rope=PLAIN)
        np.testing.assert_allclose(kernel(*map(move, arrays(1, length))), want, atol=2e-5)
    with refused():
        kernel(*map(move, arrays(1, 21)))
    with refused():
        kernel(*map(move, arrays(1, 20)), q_offset=20)


def test_lengths_count_if_the_host_has_them_and_else_the_capacity(target):
    def attend(lens):
        return ag.attention(*arrays(1, 30), rope=ROPE, kv_lens=lens, target=target)

    want = ag.reference(*arrays(1, 30), rope=PLAIN, kv_lens=[20])
    np.testing.assert_allclose(attend([20]), want, atol=2e-5)
    with refused():
        attend([21])
    call = read_call(*arrays(1, 30), "bhsd", dict(kv_lens=[5]))
    call.arrays["kv_lens"].home = "cuda"
    with refused():
        check_values(SPEC, call)


def test_an_append_beyond_the_length_writes_nothing(target):
    new, caches = arrays(2, 2)[1:], np.zeros((2, 1, 1, 30, 8), np.float32)
    with refused():
        ag.append_kv(*caches, *new, kv_lens=[19], rope=ROPE, target=target)
    assert not caches.any()
    ag.append_kv(*caches, *new, kv_lens=[18], rope=ROPE, target=target)
    assert caches[..., 18:20, :].all()


@pytest.mark.parametrize("name", ["q_positions", "kv_positions", "q_offset"])
def test_arrays_of_positions_are_refused(name):
    with refused():
        replace(SPEC, takes=[name])


@pytest.mark.parametrize(
    ("kv_len", "q_shift", "holds"),
    [(20, None, True), (21, None, False), (9, 17, True), (9, 18, False)],
)
def test_the_manifest_checks_the_length(kv_len, q_shift, holds):
    values = dict(q_len=3, kv_len=kv_len, q_shift=q_shift or 0, align_end=int(q_shift is None))
    checks = ag.emit(SPEC, arch="sm_80").manifest["checks"]
    assert all(evaluate(check["holds"], values) for check in checks) == holds


def test_a_stored_spec_opens_whole():
    stored = Path(__file__).parents[1] / "promised" / "dynamic_rope_spec_v1.json"
    assert ag.Spec.from_json(stored.read_bytes()) == SPEC


LIMITED = ag.Spec(head_dim=8, rope=ag.Rope(style="half", scaling=ag.scaling.Dynamic(21)))
INDEXED = dict(model_type="deepseek_v32", index_topk=21, qk_nope_head_dim=4, qk_rope_head_dim=4)


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(LIMITED, marks=pytest.mark.wide),
        pytest.param(
            replace(LIMITED, layout="bshd", takes=("cu_seqlens_q", "cu_seqlens_kv")),
            marks=pytest.mark.wide,
        ),
        ag.from_config(INDEXED | dict(v_head_dim=8), takes=("page_table",)),
    ],
    ids=["dynamic", "packed", "indexed pages"],
)
def test_verify_keeps_within_a_specs_limit(spec):
    report = ag.verify(ag.compile(spec, target="wgsl", schedule=ag.Schedule(decode=False)))
    assert report.ok, report
    longest = max(int(check.name.split()[-2]) for check in report.checks)
    assert longest == (10 if "cu_seqlens_kv" in spec.takes else 21)
