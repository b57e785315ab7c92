"""The matrix family on Dawn, in slices."""

from pathlib import Path

import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.runtime import open_matrix_device
from attngen.runtime.webgpu import WebGpuDevice
from tests.backends import assert_sample


@pytest.mark.parametrize("name", ["mask", "packed rope"])
def test_arrays_larger_than_a_binding(monkeypatch, name):
    monkeypatch.setenv("NODE_PATH", str(Path(__file__).with_name("node_modules")))
    usual = open_matrix_device()
    monkeypatch.setitem(usual.handle.limits, "max-storage-buffer-binding-size", 2**14)
    small = WebGpuDevice(usual.handle, usual.arch)
    monkeypatch.setattr("attngen.placement.open_matrix_device", lambda: small)
    kernel = ag.compile(
        ag.Spec(**specs.ALL[name], head_dim=16, dtype="float16"), arch="dawn-matrix"
    )
    assert kernel.schedule.family == "matrix"
    assert_sample(kernel, q_len=90, kv_len=700)
    assert_sample(kernel, q_len=600, kv_len=70, kv_heads=1, fill="probe")
