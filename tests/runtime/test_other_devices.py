"""GPUs and drivers that are not at hand, with stand-ins for what they report."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import wgpu
from packaging.requirements import Requirement

import attngen as ag
from attngen.runtime import default_target, open_device
from attngen.runtime.cuda import nvrtc
from attngen.runtime.webgpu import stopwatch, vendors
from tests.support.backends import assert_close, qkv
from tests.support.processes import run_alone

NVRTC_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(
    ("capability", "chip"),
    [(70, "sm_70"), (121, "sm_120"), (103, "sm_100"), (110, "compute_101"), (130, "compute_120")],
)
def test_a_chip_gets_code_that_runs_on_it(monkeypatch, capability, chip):
    monkeypatch.setattr(nvrtc, "_known_chips", lambda: NVRTC_12_8)
    assert nvrtc.chip_name(capability, []) == chip


def test_a_chip_of_the_future_gets_ptx():
    program = ag.emit(ag.Spec(dtype="float16", head_dim=16), arch="sm_120")
    image = nvrtc.compile_source(program.source, nvrtc.chip_name(990, [])).cubin
    assert f".entry {program.manifest['passes'][0]['entry']}".encode() in image
    assert image.endswith(b"\0")


@pytest.mark.parametrize(("extra", "releases"), [("cuda12", "12.4 12.9"), ("cuda13", "13.0 13.2")])
def test_an_extra_brings_headers_and_suits_any_minor_release(extra, releases):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needs = {x.name: x for x in map(Requirement, project["optional-dependencies"][extra])}
    assert needs["cuda-toolkit"].extras == {"cudart", "nvrtc"}
    assert all(release in needs["cuda-toolkit"].specifier for release in releases.split())
    assert not any(name.startswith("nvidia") for name in needs)


def pretend_cuda(capability=(9, 0), driver_version=13000):
    """Two GPUs, and a thread with no context. Returns the calls that select one."""
    from cuda.bindings import driver  # noqa: PLC0415

    cupy = sys.modules["cupy"] = MagicMock(ndarray=type("ndarray", (), {}))
    cupy.cuda.runtime.getDevice.return_value = cupy.cuda.driver.ctxGetCurrent.return_value = 0
    cupy.cuda.runtime.driverGetVersion.return_value = driver_version
    cupy.cuda.runtime.getDeviceProperties.return_value = dict(
        name=b"GPU",
        major=capability[0],
        minor=capability[1],
        sharedMemPerBlockOptin=2**16,
        multiProcessorCount=8,
        l2CacheSize=2**20,
    )
    calls, word = [], sys.modules["numpy"].zeros(2, "int32")
    cupy.cuda.runtime.setDevice = lambda ordinal: calls.append(("set", ordinal))

    def answer(name, result):
        setattr(driver, name, lambda *x: (driver.CUresult.CUDA_SUCCESS, result(*x)))

    answer("cuDevicePrimaryCtxRetain", lambda n: calls.append(("retain", n)) or 100 + n)
    answer("cuCtxPushCurrent", lambda context: calls.append(("push", context)))
    answer("cuCtxPopCurrent", lambda: calls.append(("pop",)))
    answer("cuMemHostAlloc", lambda *_: word.ctypes.data)
    for name in (
        "cuMemHostGetDevicePointer",
        "cuThreadExchangeStreamCaptureMode",
        "cuLibraryLoadData",
        "cuLibraryGetKernel",
        "cuLibraryUnload",
        "cuKernelGetFunction",
        "cuKernelSetAttribute",
    ):
        answer(name, lambda *_: 1)
    return calls


def use_the_second_gpu():
    calls = pretend_cuda()
    open_device("cuda", 1).load(ag.emit(ag.Spec(head_dim=4), arch="sm_75"))
    assert set(calls) == {("retain", 1), ("push", 101), ("pop",)}
    assert calls.count(("push", 101)) == calls.count(("pop",))


def test_the_second_gpu_makes_no_context_on_the_first():
    run_alone(use_the_second_gpu)


def use_a_gpu_that_nvrtc_cannot_serve(capability, driver_version, cause):
    pretend_cuda(capability, driver_version)
    with pytest.raises(ag.DeviceError, match=f"{cause}.*`cuda12`"):
        ag.attention(*qkv(1, 2, 8), target="cuda")
    assert default_target() == "wgsl"
    assert_close(ag.attention(*qkv(1, 2, 8)), *qkv(1, 2, 8))


@pytest.mark.parametrize("gpu", [((3, 5), 13000, "sm_35"), ((9, 0), 11080, "for CUDA 11.8")])
def test_a_gpu_that_nvrtc_cannot_serve_runs_wgsl_or_is_refused(gpu):
    run_alone(use_a_gpu_that_nvrtc_cannot_serve, *gpu)


@pytest.mark.parametrize(
    "info",
    [
        dict(adapter_type="IntegratedGPU", vendor_id=0x8086, device_id=0x5917),
        dict(adapter_type="DiscreteGPU", vendor_id=0x10DE, device_id=0x128B),
        dict(adapter_type="DiscreteGPU", vendor_id=0x1002, device_id=0x6779),
        dict(adapter_type="DiscreteGPU", vendor_id=0, device_id=0),
        dict(adapter_type="Unknown", vendor="nvidia", architecture="kepler"),
        dict(adapter_type="Unknown", vendor="", architecture=""),
    ],
)
def test_a_slow_gpu_stays_under_the_watchdog(info):
    assert vendors.most_work(info) / 0.2e12 < 1.5


def test_an_h100_has_long_slices():
    by_wgpu = dict(adapter_type="DiscreteGPU", vendor_id=0x10DE, device_id=0x2330)
    assert vendors.most_work(by_wgpu) == 2**40
    assert vendors.most_work(dict(vendor="nvidia", architecture="")) == 2**39


def test_intel_is_known_without_a_vendor_id():
    assert vendors.is_intel(dict(vendor_id=0, device="Intel(R) Iris(TM) Plus Graphics 655"))
    assert not vendors.is_intel(dict(vendor_id=0, device="Apple M2"))


class TestTiming:
    @pytest.fixture
    def timed(self, monkeypatch):
        monkeypatch.setattr("attngen.runtime.webgpu.device._WARM_UP_SECONDS", 0)
        arrays = [ag.to_device(x, target="wgsl") for x in qkv(1, 2, 8)]
        device = open_device("wgsl")
        return SimpleNamespace(device=device, call=lambda: ag.attention(*arrays))

    def test_one_query_set_serves_any_number_of_passes(self, timed, monkeypatch):
        monkeypatch.setattr(stopwatch, "_QUERIES", 16)
        watch = stopwatch.Stopwatch(timed.device.handle)
        monkeypatch.setattr(timed.device.handle, "create_query_set", None)
        monkeypatch.setattr(timed.device._timing, "stopwatch", watch, raising=False)
        for _ in range(41):
            timed.call()
        assert (watch.seconds() > 0).sum() == 41

    def test_the_host_clock_serves_where_timestamps_are_zero(self, timed, monkeypatch):
        encoder = type(timed.device.handle.create_command_encoder())
        if not issubclass(encoder, wgpu.GPUCommandEncoder):
            pytest.skip("needs wgpu")
        monkeypatch.setattr(encoder, "resolve_query_set", lambda *_: None)
        assert timed.device.seconds(timed.call, 3) > 0
