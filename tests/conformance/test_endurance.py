"""Many threads, many calls, and devices that run out of memory or are lost."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import wgpu

import attngen as ag
from attngen.runtime import open_device
from tests.support.backends import assert_close, normal, qkv, require
from tests.support.processes import run_alone
from tests.support.small_devices import device_like, is_cpu, small_device, use

# Between them, its prefill and decode kernels use every kind of scratch.
BUSY = ag.Spec(
    head_dim=16,
    dtype="float16",
    causal=True,
    rope=ag.Rope(style="half", scaling=ag.scaling.LongRoPE([1] * 8, [3] * 8, 100, factor=4)),
    takes=("kv_lens", "mask", "lse"),
)


def assert_threads_agree(kernel, rounds):
    """Some threads have one shape and some another, so mixed-up scratch or parameters show."""

    def job(number):
        q_len, kv_len = (1, 40)[number % 2], (90, 300)[number // 2 % 2]
        q = normal(2, 2, q_len, 16, dtype="float16", seed=number)
        k, v = (normal(2, 2, kv_len, 16, dtype="float16", seed=number + i) for i in (1, 2))
        arrays = [q, k, v, np.array([kv_len, 50 + number]), normal(q_len, kv_len, seed=number) < 1]
        if number < 6:
            arrays = [ag.to_device(x, target=kernel.target) for x in arrays]
        return arrays[:3], dict(kv_lens=arrays[3], mask=arrays[4], scale=0.1 * (1 + number // 4))

    def results(job, times=rounds):
        states = [kernel.state(*job[0], **job[1]) for _ in range(times)]
        return {tuple(np.asarray(x).tobytes() for x in state) for state in states}

    jobs = [job(number) for number in range(8)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(results, jobs))
    assert together == [results(job, 1) for job in jobs]
    for arrays, options in jobs:
        assert_close(kernel(*arrays, **options), *arrays, causal=True, rope=BUSY.rope, **options)


@pytest.fixture
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def test_threads_share_a_kernel(target, eager_switching):
    assert_threads_agree(ag.compile(BUSY, target=target), rounds=10)


@pytest.mark.wide
def test_threads_share_a_kernel_that_runs_in_slices(monkeypatch, eager_switching):
    use(monkeypatch, small_device(binding=2**13))
    assert_threads_agree(ag.compile(BUSY, target="wgsl"), rounds=3)


def test_threads_compile_one_variant_at_once(target, eager_switching):
    q, k, v = qkv(1, 20, 8)

    def strided(b, h, q_idx, kv_idx):
        return (q_idx - kv_idx) % 5 < 2

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(ag.attention, q, k, v, mask_mod=strided, target=target) for _ in "abc"]
    for call in calls:
        assert_close(call.result(), q, k, v, mask_mod=strided)


def device_holdings(target):
    if target == "cuda":
        return sys.modules["cupy"].get_default_memory_pool().used_bytes()
    return sum(kind["count"] for kind in wgpu.diagnostics.object_counts.get_dict().values())


@pytest.mark.parametrize("calls", [300, pytest.param(10_000, marks=pytest.mark.wide)])
def test_calls_leak_nothing(target, monkeypatch, calls):
    """No two steps have one scale, so each would add to any cache that had no bound."""
    monkeypatch.setattr("attngen.dispatch.run._MOST_SETTINGS", 8)
    q, k, v = (ag.to_device(x, target=target) for x in qkv(1, 1, 17, 4))
    host, lens = qkv(1, 1, 17, 4), ag.to_device([0], target=target)
    cache = [ag.to_device(x, target=target) for x in host[:2]]

    def holdings_after(steps):
        for step in steps:
            ag.append_kv(*cache, k, v, kv_lens=lens)
            parts = [ag.attention_state(q, *cache, scale=1 + step / 1e4) for _ in range(2)]
            ag.merge_states(parts)
            ag.attention_state(*host, target=target)
        del parts
        # Each collection stops tracking one more level of nested tuples.
        for _ in range(5):
            gc.collect()
        return np.array([len(gc.get_objects()), device_holdings(target)])

    # Both readings come at one point of the cycle in which replays are dropped.
    before = holdings_after(range(80))
    growth = holdings_after(range(80, 80 + calls // 5 // 8 * 8)) - before
    assert growth[0] < 40
    assert growth[1] <= 0


def test_running_out_of_cuda_memory():
    require("cuda")
    cupy, small = sys.modules["cupy"], qkv(1, 1, 4, 64)
    huge = cupy.broadcast_to(cupy.asarray(small[0]), (2**20, 2**10, 4, 64))
    with pytest.raises(ag.DeviceError, match=r"(?i)out of memory"):
        ag.attention(huge, huge, huge)
    assert_close(ag.attention(*small, target="cuda"), *small)


def test_running_out_of_webgpu_memory():
    device, small = open_device("wgsl"), qkv(1, 1, 4, 64)
    if is_cpu(device) or device.largest_buffer < 2**39:
        pytest.skip("no single buffer can exhaust this device")
    with pytest.raises(ag.DeviceError, match=f"allocating {2**39} bytes"):
        ag.to_device(np.broadcast_to(np.float32(0), (2**37,)), target="wgsl")
    assert_close(ag.attention(*small, target="wgsl"), *small)


def test_a_webgpu_call_survives_a_failure_of_each_allocation(monkeypatch):
    device = use(monkeypatch, device_like(open_device("wgsl")))
    arrays, create = qkv(1, 2, 8), device.handle.create_buffer

    def scarce(**options):
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        return create(**options)

    monkeypatch.setattr(device.handle, "create_buffer", scarce)
    # The parameters, which are then kept; the output; q, k and v; the scratch.
    for allowed in (0, 1, 1, 2, 3, 4):  # noqa: B007
        with pytest.raises(ag.DeviceError, match="Not enough memory"):
            ag.attention(*arrays, target="wgsl")
    allowed = 5
    assert_close(ag.attention(*arrays, target="wgsl"), *arrays)


def test_a_result_too_large_for_the_host():
    huge = np.broadcast_to(normal(1, 1, 4, 64), (2**30, 2**20, 4, 64))
    with pytest.raises(ag.DeviceError, match=f"allocating {2**60} bytes"):
        ag.attention(huge, huge, huge, target="wgsl")


def assert_all_fail_after(lose, target):
    host = qkv(1, 2, 8)
    q, k, v = (ag.to_device(x, target=target) for x in host)
    out = ag.attention(q, k, v, out=ag.attention(q, k, v))
    lose()
    for attempt in (
        out.numpy,
        lambda: q.assign(0.0),
        lambda: ag.attention(q, k, v, out=out).numpy(),
        lambda: ag.attention(*host, target=target),
        lambda: ag.attention(q, k, v, causal=True).numpy(),
        lambda: ag.to_device(host[0], target=target),
    ):
        with pytest.raises(ag.DeviceError):
            attempt()


def test_a_lost_webgpu_device(monkeypatch):
    device = use(monkeypatch, device_like(open_device("wgsl")))
    assert_all_fail_after(device.handle.destroy, "wgsl")


def lose_a_cuda_context():
    import cupy  # noqa: PLC0415

    trap = cupy.RawKernel('extern "C" __global__ void stop() { __trap(); }', "stop")
    assert_all_fail_after(lambda: trap((1,), (1,), ()), "cuda")


def test_a_lost_cuda_device():
    """In a process of its own, since CUDA never recovers."""
    require("cuda")
    run_alone(lose_a_cuda_context)
