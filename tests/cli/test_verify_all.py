"""`attngen verify --all`: its choice of cases, its processes, its report and its random draws."""

import getpass
import json
import multiprocessing
import os
import random
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import attngen as ag
from attngen.cli import conformance
from attngen.conformance import subject as subjects
from attngen.conformance.differential import draw
from attngen.conformance.drawn_kernels import draw_kernel
from attngen.conformance.report import anonymous
from attngen.conformance.subject import SUBJECTS
from attngen.conformance.tasks import Outcome, Task, attempt, select
from attngen.conformance.workers import run_tasks
from attngen.dispatch.devices import Site
from attngen.program.arch import PRESETS
from attngen.runtime.cuda import nvrtc
from attngen.spec.operands import TAKES
from attngen.spec.scaling import KINDS
from tests.support.commands import attngen

CUDA_FAMILIES = [s for s in SUBJECTS.values() if s.target == "cuda" and s.family]
WINDOW = "faults/window_counts_distances"


def attempt_on_changed_source(old, new, task):
    device = SUBJECTS[task.subject].device
    load = device.load
    device.load = lambda p: load(ag.Program(p.source.replace(old, new), p.manifest))
    return attempt(task)


@pytest.fixture
def plant(monkeypatch):
    """Changes the source of every kernel that the suite's processes load."""

    def plant(old, new):
        work = partial(attempt_on_changed_source, old, new)
        monkeypatch.setattr(conformance, "run_tasks", partial(run_tasks, work=work))

    return plant


@pytest.fixture
def hopper(monkeypatch):
    """The CUDA families, as an H100 offers them. Enough to draw for, and not to launch on."""
    device = SimpleNamespace(arch=PRESETS["sm_90"])
    monkeypatch.setattr(subjects, "place", lambda _, target, arch: Site(device, PRESETS.get(arch)))
    return [replace(subject) for subject in CUDA_FAMILIES]


def test_a_run_that_passes():
    report = json.loads(attngen(f"verify --all --family tiled --only {WINDOW} --json").stdout)
    counts = dict(passed=1, failed=0, refused=0, random_passed=0, random_failed=0)
    assert (report["version"], report["ok"]) == (1, True)
    assert report["families"] == {"wgsl-tiled": counts}
    assert report["devices"][0]["name"] == SUBJECTS["wgsl"].device.name
    assert {"attngen", "numpy", "wgpu", "Python"} <= report["versions"].keys()


@pytest.mark.wide
def test_a_failure_comes_with_a_command_that_repeats_it(plant):
    plant("q_idx - 1", "q_idx - 2")
    text = attngen("verify --all --family tiled --only 'faults/window_c*'", status=1).stdout
    command = f"verify --all --target wgsl --family tiled --only {WINDOW}"
    assert f"FAILED: attngen {command}\n" in text
    assert attngen(command, status=1).stdout == text


@pytest.mark.wide
def test_a_random_draw_catches_a_wrong_kernel_and_names_its_seed(plant):
    plant("0.0, sum == 0.0 ||", "0.0, sum == 0.0 || row == 0 ||")
    result = attngen("verify --all --family tiled --only random --draws 3 --json", status=1)
    failure, *_ = json.loads(result.stdout)["failures"]
    assert failure["command"][:-1].endswith("--family tiled --only random/")
    assert "Schedule(family='tiled'" in failure["message"]


def test_an_interrupted_run_is_reported_and_does_not_pass(monkeypatch):
    def interrupted(tasks, jobs):
        yield Outcome(tasks[0], "passed")
        raise KeyboardInterrupt

    monkeypatch.setattr(conformance, "run_tasks", interrupted)
    result = attngen("verify --all --family tiled --only random --draws 3", status=1)
    assert "Interrupted, with 2 still to run" in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--all --causal", "--causal has no meaning"),
        ("--all --head-dim 0", "--head-dim has no meaning"),
        ("--draws 0", "Pass --all too"),
        ("--all --family tiled --only fualts", "faults"),
        ("--all --target wgsl --family mma", "--family must be one of"),
        ("--all --family tiled --only kv_cache", "nothing to run"),
    ],
)
def test_bad_flags(flags, message):
    assert message in attngen(f"verify {flags}", status=2).stderr


def test_draws_are_shared_among_the_families():
    tasks = select([*CUDA_FAMILIES, SUBJECTS["cuda"]], ["random"], 2 * len(CUDA_FAMILIES))
    assert len(set(tasks)) == len(tasks)
    assert Counter(task.subject for task in tasks) == {s.name: 2 for s in CUDA_FAMILIES}


def misbehave(task):
    if task.case == "crash":
        os._exit(7)
    time.sleep(3600 * (task.case == "hang"))
    return Outcome(task, "passed")


def test_a_crash_costs_only_its_case():
    outcomes = run_tasks([Task("wgsl", "crash"), Task("wgsl", "fine")], 1, misbehave)
    assert [(o.status, o.message) for o in outcomes] == [
        ("failed", "the process died, with exit code 7"),
        ("passed", ""),
    ]


def test_a_hang_is_a_failure_and_its_process_is_ended():
    (outcome,) = run_tasks([Task("wgsl", "hang")], 1, misbehave, patience=0.1)
    assert (outcome.status, outcome.message[:15]) == ("failed", "no answer after")
    assert not multiprocessing.active_children()


def test_reports_name_no_path_or_user(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/Users/Ada King"))
    monkeypatch.setattr(getpass, "getuser", lambda: "aking")
    private = r"'/Users/Ada King/x.so', C:\Users\aking\a.dll or /opt/secret/lib for aking"
    assert anonymous(private) == "'<path>', <path> or <path> for <name>"
    public = "random/12 has (kv_idx / 4) and ((I % 64) / 8) in faults/softcap/44"
    assert anonymous(public) == public


def test_a_seed_gives_one_draw(hopper):
    first, again, other = (draw(hopper[0], seed) for seed in (1, 1, 2))
    assert (
        (first.spec, first.schedule) == (again.spec, again.schedule) != (other.spec, other.schedule)
    )
    assert [s.q.tobytes() for s, _ in first.samples] == [s.q.tobytes() for s, _ in again.samples]


@pytest.mark.wide
def test_draws_reach_every_feature(hopper):
    rng, usual = random.Random(0), vars(ag.Spec())
    specs, arches, schedules = zip(*(draw_kernel(s, rng) for s in hopper * 60), strict=True)
    # These have cases of their own, and the gradients' draws add dropout.
    apart = {"dropout", "block_size"}
    assert {name for s in specs for name, x in vars(s).items() if x != usual[name]} | apart == set(
        usual
    )
    assert {name for spec in specs for name in spec.takes} == set(TAKES) - {"key_blocks"}
    # A kernel with Dynamic is the unscaled one.
    scalings = {*KINDS.values(), type(None)} - {ag.scaling.Dynamic}
    assert {type(s.rope.scaling) for s in specs if s.rope} == scalings
    knobs = {name for schedule in schedules for name, x in vars(schedule).items() if x}
    assert knobs == vars(ag.Schedule()).keys() - {"decode", "batch_invariant"}
    assert {"sm_75", "sm_80", "sm_90", None} <= set(arches)
    samples = (sample for seed in range(100) for sample, _ in draw(hopper[0], seed).samples)
    assert any(0 in sample.q.shape for sample in samples)


@pytest.mark.wide
def test_cuda_draws_compile(hopper):
    for subject in hopper:
        drawn = draw(subject, 0)
        program = ag.emit(drawn.spec, arch=drawn.arch or "sm_90", schedule=drawn.schedule)
        chip = nvrtc.chip_name(90, program.manifest["requires"]["features"])
        assert nvrtc.compile_source(program.source, chip).cubin.startswith(b"\x7fELF")
