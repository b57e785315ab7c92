"""The public functions, apart from the numbers that conformance checks."""

import copy
import pickle
from dataclasses import FrozenInstanceError, replace
from types import SimpleNamespace

import numpy as np
import pytest
import wgpu

import attngen as ag
from attngen.conformance import specs
from attngen.dispatch import loading
from attngen.runtime import open_device
from attngen.runtime.webgpu.adapters import open_adapter
from tests.support.backends import assert_close, assert_verified, qkv
from tests.support.substitutes import substitute


def test_lengths_scale_and_tables_never_recompile(target):
    def call(length, scale):
        q, k, v = qkv(length, 2, length, 24)
        options = dict(scale=scale, inputs={"gain": scale}, causal=True)
        options["score_mod"] = lambda score, b, h, q_idx, kv_idx, *, gain: score * gain
        assert_close(ag.attention(q, k, v, **options, target=target), q, k, v, **options)

    call(3, 0.5)
    compiled = loading.load.cache_info().misses
    call(9, 0.25)
    assert loading.load.cache_info().misses == compiled


def test_a_function_sees_what_it_captures_now(target):
    q, k, v = qkv(1, 20, 8)
    reach = [0]

    def near(b, h, q_idx, kv_idx):
        return abs(q_idx - kv_idx) <= reach[0]

    for reach[0] in (1, 5):
        out = ag.attention(q, k, v, mask_mod=near, target=target)
        assert_close(out, q, k, v, window=(reach[0], reach[0]))


def test_device_arrays_stay_on_the_device(target):
    host = qkv(2, 33, 8, dtype="bfloat16")
    q, k, v = (ag.to_device(x, target=target) for x in host)
    once = ag.attention(q, k, v)
    assert isinstance(once, ag.DeviceArray)
    assert (once.shape, once.dtype, once.target) == (q.shape, host[0].dtype, target)
    first = once.numpy()
    assert ag.attention(once, once, v, out=once) is once
    assert_close(once.numpy(), first, first, host[2])


def test_state_of_a_compiled_kernel(target):
    q, k, v = qkv(2, 3, 17, 8)
    out, lse = ag.compile(ag.Spec(head_dim=8), target=target).state(q, k, v)
    assert (lse.shape, lse.dtype) == ((2, 3, 17), np.float32)
    assert_close(out, q, k, v, lse=lse)


def test_specs_are_values():
    spec = ag.Spec(**specs.ALL["everything"])
    assert len({spec, copy.deepcopy(spec), replace(spec), ag.Spec.from_json(spec.to_json())}) == 1
    assert pickle.loads(pickle.dumps(ag.Spec(window=[3, 0]))) == ag.Spec(window=(3, 0))
    with pytest.raises(FrozenInstanceError):
        spec.causal = True


def test_a_saved_program_launches_from_its_files_alone(target, tmp_path, monkeypatch):
    spec = ag.Spec(**specs.ALL["everything"], dtype="float16")
    saved = ag.Program.load(ag.compile(spec, target=target).program.save(tmp_path))
    substitute(monkeypatch, lambda *_: saved)
    reread = ag.Spec.from_json(next(tmp_path.glob("*.json")).read_text())
    assert_verified(ag.compile(reread, target=target))


@pytest.fixture(scope="module")
def plain_device():
    """Held to WebGPU's default limits, with no optional feature."""
    info = open_device("wgsl").handle.adapter.info
    adapter = next(a for a in wgpu.gpu.enumerate_adapters_sync() if a.info == info)
    limits = adapter.limits | {
        "max-compute-workgroup-storage-size": 16384,
        "max-compute-invocations-per-workgroup": 256,
        "max-storage-buffers-per-shader-stage": 8,
        "max-storage-buffer-binding-size": 2**27,
        "max-buffer-size": 2**28,
    }
    features, request = {"timestamp-query"} & adapter.features, adapter.request_device_sync
    return open_adapter(
        SimpleNamespace(info=info, features=features, limits=limits, request_device_sync=request)
    )


@pytest.mark.parametrize(
    ("fields", "schedule"),
    [
        (dict(head_dim=128, dtype="float16", causal=True), ag.Schedule(tile_q=64, tile_kv=16)),
        (dict(head_dim=512), None),
        (specs.ALL["everything"], None),
    ],
    ids=["chosen tiles", "largest head", "more arrays than bindings"],
)
def test_portable_kernels_run_on_a_plain_device(plain_device, monkeypatch, fields, schedule):
    monkeypatch.setattr("attngen.dispatch.devices.open_device", lambda *which: plain_device)
    spec = ag.Spec(**fields)
    kernel = ag.compile(spec, target="wgsl", arch="portable", schedule=schedule)
    assert kernel.program == ag.emit(spec, schedule=schedule)
    assert_verified(kernel)


def test_a_program_that_the_device_cannot_hold_is_refused(plain_device):
    with pytest.raises(ag.UnsupportedError, match="subgroups"):
        plain_device.load(ag.emit(ag.Spec(), arch="desktop"))


def test_assign(target):
    floats, small = (
        ag.to_device(np.ones((2, 3), np.float16), target=target),
        ag.to_device(np.uint8([1]), target=target),
    )
    floats.assign([0, 1, 2])
    np.testing.assert_array_equal(floats, [[0, 1, 2]] * 2)
    for array, values, message in (
        (floats, [1.0, 2.0], "must broadcast"),
        (small, 300, "do not fit uint8"),
        (small, 0.5, "of the array's kind"),
    ):
        with pytest.raises(ag.InputError, match=message):
            array.assign(values)
    np.testing.assert_array_equal(small.numpy(), np.uint8([1]), strict=True)


def test_many_short_sequences_fit_a_plain_device(plain_device, monkeypatch):
    monkeypatch.setattr("attngen.dispatch.devices.open_device", lambda *which: plain_device)
    q, (_, k, v) = np.zeros((2000, 12, 16, 4), np.float32), qkv(2000, 12, 1, 4)
    np.testing.assert_allclose(ag.attention(q, k, v, target="wgsl"), v + q, 1e-6)
