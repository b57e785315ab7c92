"""Tuning and verifying gradients. Times are made up here."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.api.backward import BACKWARD
from attngen.api.kernel import pinned_kernel
from attngen.api.verify import verify_each
from attngen.compiler.programs.backward import build_backward_program
from attngen.dispatch import loading, tuned
from attngen.dispatch.devices import place
from attngen.program.arch import PRESETS
from attngen.program.schedule import Shape
from attngen.runtime.launch import Launcher
from attngen.spec.gradients import BackwardForm, backward_form
from attngen.tuning import search
from attngen.tuning.workload import Workload, workload_for
from tests.support.backends import qkv
from tests.support.commands import attngen

SPEC, SHAPE = ag.Spec(head_dim=4, causal=True, sinks=True), Shape(1, 2, 40, 40)
PLACE = dict(target="wgsl", arch="portable")
FLAGS = "--kernel backward --head-dim 4 --causal --sinks --target wgsl --arch portable --wrt sinks"
SHAPE_FLAGS = "--heads 2 --q-len 40"
FORM = BackwardForm(("sinks",), False)
FASTEST = ag.Schedule(family="backward_tiled", tile_q=2, tile_kv=16, threads=32, lanes=1, stages=1)


@pytest.fixture(autouse=True)
def _one_fast_candidate(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Workload, "seconds", lambda _, kernel, n: 2 - (kernel.schedule == FASTEST))
    monkeypatch.setattr(search, "candidates", lambda *_: [FASTEST])
    yield
    BACKWARD.forget()


_candidates, _seconds = search.candidates, Workload.seconds


def tune():
    shape = SHAPE._asdict()
    return ag.autotune(SPEC, shape=shape, **PLACE, budget=600, backward=True, wrt=["sinks"])


def miscompute(monkeypatch, right, wrong, takes=()):
    """Rewrites the source of FASTEST, for specs that take these."""
    real = loading.load

    def load(build, site, **arguments):
        if arguments.get("schedule") != FASTEST or arguments["spec"].takes != takes:
            return real(build, site, **arguments)
        program = build(arch=site.arch, **arguments)
        assert right in program.source
        source = program.source.replace(right, wrong)
        return Launcher(ag.Program(source, program.manifest), site.device)

    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(loading, "load_together", loading.load_together.__wrapped__)


WITHOUT_DELTA = " - of_row.y)", ")"


def test_the_winner_serves_its_own_gradients_in_its_own_bucket(monkeypatch):
    used, real = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *a: used.append(a[0].program) or real(*a))

    def runs_winner(length, wrt=("sinks", "q"), **options):
        q, k, v = qkv(2, length, 4)
        options |= dict(causal=True, sinks=np.ones(2, np.float32), **PLACE)
        state = ag.attention_state(q, k, v, **options)
        assert used[-1].manifest["schedule"]["family"] in ("tiled", "decode_tiled")
        found = ag.attention_backward(q, k, v, state, v, wrt=wrt, **options)
        wanted = ag.reference_backward(q, k, v, v, wrt=wrt, **options)
        np.testing.assert_allclose(found.k, wanted.k, atol=1e-4)
        return ag.Schedule(**used[-1].manifest["schedule"]) == FASTEST

    assert not runs_winner(64)
    assert tune() == FASTEST
    assert runs_winner(64)
    assert not runs_winner(65)
    assert not runs_winner(64, wrt=())
    assert not runs_winner(64, batch_invariant=True)


@pytest.mark.wide
@pytest.mark.parametrize("takes", [(), ("lse",)])
def test_wrong_gradients_cannot_win(monkeypatch, takes):
    miscompute(monkeypatch, *WITHOUT_DELTA, takes)
    assert tune() != FASTEST


@pytest.mark.wide
def test_verify_checks_the_stored_winner(monkeypatch):
    assert tune() == FASTEST
    miscompute(monkeypatch, *WITHOUT_DELTA)
    report = ag.verify(ag.compile(SPEC, **PLACE), backward=True, wrt=["sinks"])
    failed = [check.name for check in report.checks if not check.ok]
    assert failed
    assert all(name.startswith("backward_tiled 2 x 16") for name in failed)
    assert "FAIL" in attngen(f"verify {FLAGS}", 1).stdout


@pytest.mark.wide
@pytest.mark.parametrize(
    "fields",
    [
        dict(takes=("bias", "lse"), dropout=0.25),
        dict(layout="bshd", takes=("cu_seqlens_q", "cu_seqlens_kv", "lse"), q_heads_per_kv=2),
    ],
)
def test_the_check_at_full_shape(monkeypatch, fields):
    spec, site = replace(SPEC, **fields), place(None, "wgsl", "portable")
    form = BackwardForm(("bias", "sinks") if "bias" in spec.takes else (), False)
    workload = workload_for(spec, site, Shape(3, 4, 150, 170), None, form)
    kernel = pinned_kernel(spec, site, FASTEST, form)
    assert workload.is_right(kernel)
    assert _seconds(workload, kernel, 2) > 0

    def with_a_stray(*arrays, **options):
        found = kernel(*arrays, **options)
        grad_q = found["q"].numpy()
        grad_q.flat[np.flatnonzero(grad_q == 0)[-1]] = 1e-20
        return found | {"q": ag.to_device(grad_q, **PLACE)}

    assert not workload.is_right(with_a_stray)
    miscompute(monkeypatch, *WITHOUT_DELTA, spec.takes)
    assert not workload.is_right(pinned_kernel(spec, site, FASTEST, form))


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(3))
def test_drawn_candidates_are_right(target, seed):
    spec, site = ag.Spec(head_dim=24, dtype="bfloat16", causal=True), place(None, target, None)
    form = backward_form(spec, target, (), seed == 1)
    schedule = random.Random(seed).choice(_candidates(spec, site.arch, SHAPE, form))
    report = verify_each([pinned_kernel(spec, site, schedule, form)], None)
    assert report, f"{schedule}\n{report}"


@pytest.mark.parametrize(
    ("arch", "families"),
    [
        ("portable", {"backward_tiled"}),
        ("sm_80", {"backward_mma", "backward_general"}),
        ("sm_90", {"backward_wgmma", "backward_mma", "backward_general"}),
    ],
)
def test_each_arch_searches_its_backward_families(arch, families):
    spec = ag.Spec(dtype="bfloat16", rope=ag.Rope(style="half"))
    found = _candidates(spec, PRESETS[arch], SHAPE, FORM)
    assert {schedule.family for schedule in found} == families
    assert {schedule.k_rotation for schedule in found} == {"prepass"}
    assert len(found) > 8


@pytest.mark.wide
def test_the_commands():
    assert "attngen autotune" in attngen(f"emit --tuned {FLAGS} {SHAPE_FLAGS}", 2).stderr
    chosen = attngen(f"autotune {FLAGS} {SHAPE_FLAGS} --budget 600").stdout
    program = build_backward_program(SPEC, PRESETS["portable"], ["sinks"], schedule=FASTEST)
    assert attngen(f"emit --tuned {FLAGS} {SHAPE_FLAGS}").stdout == program.source
    assert attngen(f"emit {FLAGS} {chosen}").stdout == program.source
    assert "--kernel backward --wrt sinks" in attngen("tuned list").stdout
    timed = json.loads(attngen(f"bench {FLAGS} {SHAPE_FLAGS} --json").stdout)
    assert timed["schedule"] == program.manifest["schedule"]
    assert "9 of 9 checks passed" in attngen(f"verify {FLAGS} {chosen}").stdout


def test_a_stored_result_opens_whole():
    path = Path(__file__).parents[1] / "promised" / "backward_tuning_v1.json"
    (entry,) = tuned.read_document(path)
    assert entry.schedule == FASTEST
    assert entry.key["backward"] == {"wrt": ["sinks"], "deterministic": False}
    assert entry.record() == json.loads(path.read_text())["results"][0]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, dict(wrt=["sinks"]), "Pass backward=True"),
        ({}, dict(backward=True, wrt=["bias"]), "It has: sinks"),
        (dict(takes=("kv_lens", "page_table")), dict(backward=True), "no gradients"),
    ],
)
def test_refusals(fields, options, message):
    with pytest.raises(ag.Error, match=message):
        ag.autotune(replace(SPEC, **fields), shape=SHAPE._asdict(), **PLACE, **options)


@pytest.mark.parametrize("command", ["emit", "verify", "bench", "autotune"])
def test_wrt_needs_the_backward_kernel(command):
    assert "--kernel backward" in attngen(f"{command} --sinks --wrt sinks", 2).stderr
