"""The matrix family, and the Dawn runtime that launches it."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import attngen as ag
from attngen.cli import main
from attngen.conformance import specs
from attngen.conformance.subject import SUBJECTS
from attngen.conformance.tasks import select
from attngen.runtime import open_matrix_device
from attngen.runtime.webgpu.dawn import start_dawn
from attngen.runtime.webgpu.device import WebGpuDevice
from tests.support.backends import assert_close, assert_sample, qkv

FLAGS = ["--arch", "dawn-matrix", "--dtype", "float16", "--head-dim", "8"]
# A CPU driver takes seconds to compile each kernel. `make test-gpu` runs them all.
CASES = [
    "built_in/variant/causal_with_lengths",
    "built_in/variant/grouped_bshd",
    "built_in/head_size/3_5",
    "custom/variant/alibi",
    "custom/variant/documents",
    "custom/variant/everything",
    "custom/variant/packed",
    "faults/row_with_no_key",
    "faults/garbage_past_the_lengths/nan",
    "faults/lowest_float_as_a_bias",
    "faults/float16_scores_do_not_overflow",
    "faults/scores_that_keep_growing",
    "faults/empty_sequences_beside_others",
    "paged/variant/paged",
    "rope/variant/rope_at_given_positions",
]


@pytest.fixture(autouse=True)
def _find_dawn(monkeypatch):
    monkeypatch.setenv("NODE_PATH", str(Path(__file__).with_name("node_modules")))


@pytest.mark.parametrize("case", CASES)
def test_conformance(case):
    (task,) = select([SUBJECTS["wgsl-matrix"]], [case], 0)
    task.run()


def test_a_survey_is_read_back_from_dawn(monkeypatch):
    device, dispatch, submissions = open_matrix_device(), WebGpuDevice.dispatch, []
    monkeypatch.setitem(device.values, "max_work", 2**28)
    monkeypatch.setattr(WebGpuDevice, "dispatch", lambda *a: submissions.append(1) or dispatch(*a))
    q, k, v = qkv(1, 1, 8192, 8, dtype="float16")
    ids = np.arange(8192) // 64
    options = dict(mask_mod=lambda b, h, q, kv, *, run: run[q] == run[kv], inputs={"run": ids})
    out = ag.attention(
        q, k, v, arch="dawn-matrix", schedule=ag.Schedule(family="matrix"), **options
    )
    assert_close(*(x[:, :, :256] for x in (out, q, k, v)), **options)
    assert len(submissions) == 2


def test_two_strips_a_subgroup():
    arch = open_matrix_device().arch
    schedule = ag.Schedule(tile_q=4 * arch.matrix_size, threads=2 * arch.subgroup_size)
    spec = ag.Spec(head_dim=8, dtype="float16", causal=True)
    kernel = ag.compile(spec, arch="dawn-matrix", schedule=schedule)
    assert kernel.schedule.family == "matrix"
    assert ag.verify(kernel).ok


@pytest.mark.parametrize("name", ["mask", "packed rope"])
def test_arrays_larger_than_a_binding(monkeypatch, name):
    usual = open_matrix_device()
    monkeypatch.setitem(usual.handle.limits, "max-storage-buffer-binding-size", 2**14)
    small = WebGpuDevice(usual.handle, usual.arch)
    monkeypatch.setattr("attngen.dispatch.devices.open_matrix_device", lambda: small)
    kernel = ag.compile(
        ag.Spec(**specs.ALL[name], head_dim=16, dtype="float16"), arch="dawn-matrix"
    )
    assert kernel.schedule.family == "matrix"
    assert_sample(kernel, q_len=90, kv_len=700)
    assert_sample(kernel, q_len=600, kv_len=70, kv_heads=1, fill="probe")


def test_bench_and_autotune_reach_it(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path))
    shape = ["--heads", "1", "--q-len", "200", "--json"]
    timed = CliRunner().invoke(main, ["bench", *FLAGS, *shape])
    assert json.loads(timed.stdout)["schedule"]["family"] == "matrix"
    assert json.loads(timed.stdout)["ms"] > 0
    tuned = CliRunner().invoke(main, ["autotune", *FLAGS, *shape, "--budget", "10"])
    assert json.loads(tuned.stdout)["tile_q"] > 0
    assert "matrix" in tuned.stderr


def test_arrays_stay_on_dawn_and_other_types_run_there():
    arrays = qkv(2, 20, 8)
    resident = [ag.to_device(x, arch="dawn-matrix") for x in arrays]
    assert_close(ag.attention(*resident, arch="dawn-matrix").numpy(), *arrays)
    with pytest.raises(ag.InputError, match="Pass that arch to to_device"):
        ag.attention(*[ag.to_device(x, target="wgsl") for x in arrays], arch="dawn-matrix")


def test_a_dropped_buffer_is_released_and_a_live_one_is_not():
    kept, dropped = (ag.to_device(np.arange(n), arch="dawn-matrix") for n in (5, 6))
    link, number = open_matrix_device().handle.link, dropped._view.data.number
    del dropped
    gc.collect()
    assert number in link.dropped
    assert kept.numpy().tolist() == [0, 1, 2, 3, 4]
    assert number not in link.dropped


def test_an_error_does_not_outlast_its_call_but_a_dead_process_does():
    handle = start_dawn()
    with pytest.raises(ag.DeviceError, match="nonsense"):
        handle.create_shader_module(code="nonsense")
    assert handle.create_buffer(size=16, usage=8).size == 16
    handle.link._process.kill()
    for _ in range(2):
        with pytest.raises(ag.DeviceError, match="node process ended"):
            handle.create_buffer(size=16, usage=8)


@pytest.mark.parametrize(
    ("variable", "cause"), [("PATH", "no `node`"), ("NODE_PATH", "no package")]
)
def test_what_is_missing_is_named(variable, cause, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, str(tmp_path))
    command = [sys.executable, "-m", "attngen", "verify", *FLAGS]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 3
    assert cause in result.stderr
    assert "npm install webgpu" in result.stderr
