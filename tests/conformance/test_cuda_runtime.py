"""The fault flag, streams, graphs and contexts, with CuPy and with torch."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attngen as ag
from attngen.api.attending import forget_replays
from attngen.base.arrays import view_of
from attngen.dispatch import loading
from attngen.program import faults
from attngen.runtime import open_device
from attngen.runtime.cuda import nvrtc
from attngen.runtime.launch import Launcher
from tests.support.backends import assert_close, qkv, require
from tests.support.processes import run_alone

cupy = pytest.importorskip("cupy")
driver = pytest.importorskip("cuda.bindings.driver")

STALL = cupy.RawKernel(
    'extern "C" __global__ void stall() '
    "{ for (long long end = clock64() + 100000000; clock64() < end;); }",
    "stall",
)


class Cupy:
    name = "cupy"
    put, get = staticmethod(cupy.asarray), staticmethod(cupy.asnumpy)

    @contextlib.contextmanager
    def side_stream(self):
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr

    def captured(self, step):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                result = step()
            finally:
                graph = stream.end_capture()
        return result, graph.launch


class Torch:
    name = "torch"

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("torch has no CUDA")

    def put(self, array):
        return self.torch.tensor(array, device="cuda")

    def get(self, tensor):
        return tensor.cpu().numpy()

    @contextlib.contextmanager
    def side_stream(self):
        self.torch.cuda.synchronize()
        with self.torch.cuda.stream(stream := self.torch.cuda.Stream()):
            yield stream.cuda_stream

    def captured(self, step):
        with self.torch.cuda.graph(graph := self.torch.cuda.CUDAGraph()):
            result = step()
        return result, graph.replay


@pytest.fixture(autouse=True)
def _cuda():
    require("cuda")


@pytest.fixture(params=[Cupy, Torch])
def library(request):
    return request.param()


@pytest.fixture
def other(library):
    return Torch() if library.name == "cupy" else Cupy()


def stall(stream):
    """Keeps a stream busy for some 50 ms, so that whatever fails to wait for it runs early."""
    one = (1, 1, 1)
    cupy.cuda.driver.launchKernel(STALL.kernel.ptr, *one, *one, 0, stream, 0, 0)


def halves(*shape):
    return qkv(*shape, dtype="float16")


class TestFaultFlag:
    @staticmethod
    def report(library, holds=True, fault="BAD_PAGE"):
        open_device("cuda").memory(library.name).report_if(library.put(np.array(holds)), fault)
        cupy.cuda.runtime.deviceSynchronize()

    def test_every_route_raises_it_once(self, library):
        host = halves(1, 2, 4, 16)
        q, k, v, *cache = map(library.put, (*host, *host[1:]))
        lens, ours = library.put(np.int32([0])), ag.to_device(host[0], target="cuda")
        kernel = ag.compile(ag.Spec(dtype="float16", head_dim=16), target="cuda")
        state = ag.attention_state(q, k, v)
        for route in 2 * (
            lambda: ag.attention_state(q, k, v),
            lambda: kernel(q, k, v),
            lambda: kernel(*host),
            lambda: ag.append_kv(*cache, k, v, kv_lens=lens),
            lambda: ag.merge_states([state, state]),
            ours.numpy,
        ):
            self.report(library)
            with pytest.raises(ag.InputError, match=f"earlier call.*{faults.FAULTS['BAD_PAGE']}"):
                route()
            self.report(library, holds=False)
            route()

    def test_a_read_back_raises_what_it_waited_for(self):
        host, holds = halves(1, 2, 4, 16), cupy.array(True)
        ours = ag.to_device(host[0], target="cuda")
        for read in (ours.numpy, lambda: ag.attention(*host, target="cuda")):
            read()
            stall(0)
            open_device("cuda").memory("cupy").report_if(holds, "CACHE_FULL")
            with pytest.raises(ag.InputError, match="no room"):
                read()

    def test_a_graph_reports_even_as_the_first_use(self, library):
        run_alone(report_from_a_graph, type(library).__name__)


def report_from_a_graph(name):
    library = globals()[name]()
    holds = library.put(np.array(False))

    def step():
        memory = open_device("cuda", 0).memory(library.name)
        assert memory.is_capturing
        memory.report_if(holds, "BAD_LENGTH")

    replay = library.captured(step)[1]
    replay()
    cupy.cuda.runtime.deviceSynchronize()
    assert not open_device("cuda").memory(library.name).is_capturing
    holds[...] = True
    replay()
    cupy.cuda.runtime.deviceSynchronize()
    with pytest.raises(ag.InputError, match="kv_lens"):
        ag.to_device([0], target="cuda")


def test_wide_integers_saturate(library):
    most, memory = 2**31 - 1, open_device("cuda").memory(library.name)
    for values, wanted in (
        (np.int64([-(2**40), -3, 2**32 + 1]), [-most - 1, -3, most]),
        (np.uint32([3, 2**31]), [3, most]),
        (np.uint64([3, 2**63 + 1]), [3, most]),
    ):
        copy = memory.packed_copy(view_of("values", library.put(values)), "int32")
        assert memory.download(copy).tolist() == wanted


class TestTwoLibraries:
    """Each runs thrice: with a wait for the compiler, then checked in full or replayed."""

    def test_attention_waits_for_the_other_stream(self, library, other):
        host = halves(1, 2, 40, 16)
        q, k, v = library.put(host[0]), other.put(host[1]), other.put(host[2])
        for _ in range(3):
            late = k * 0
            with library.side_stream(), other.side_stream() as stream:
                stall(stream)
                late[...] = k
                assert_close(library.get(ag.attention(q, late, v)), *host)

    @pytest.mark.parametrize("margin", [0, 1])
    def test_the_other_stream_waits_for_attention(self, library, other, margin):
        host = halves(1, 2, 40, 16)
        for _ in range(3):
            q, k, v = library.put(host[0]), other.put(host[1]), other.put(host[2])
            out = other.put(np.zeros((1, 2, 40, 16 + margin), np.float16))[..., margin:]
            with other.side_stream(), library.side_stream() as stream:
                stall(stream)
                ag.attention(q, k, v, out=out)
                k[...] = 0
                assert_close(other.get(out), *host)

    def test_append(self, library, other):
        host = halves(1, 2, 4, 16)[1:]
        new, lens = list(map(library.put, host)), library.put(np.int32([0]))
        for _ in range(3):
            cache = [other.put(0 * x) for x in host]
            with other.side_stream(), library.side_stream() as stream:
                stall(stream)
                ag.append_kv(*cache, *new, kv_lens=lens)
                np.testing.assert_array_equal(other.get(cache[1]), host[1])

    def test_merge(self, library, other):
        q, k, v = host = halves(1, 2, 40, 16)
        first = ag.attention_state(*map(library.put, (q, k[:, :, :9], v[:, :, :9])))
        second = ag.attention_state(*map(other.put, (q, k[:, :, 9:], v[:, :, 9:])))
        for _ in range(3):
            late = second.out * 0
            with library.side_stream(), other.side_stream() as stream:
                stall(stream)
                late[...] = second.out
                assert_close(library.get(ag.merge_states([first, (late, second.lse)]).out), *host)

    def test_a_capture_takes_the_call_or_refuses_it(self, library, other):
        host = halves(1, 2, 40, 16)
        q, k, v = library.put(host[0]), other.put(host[1]), other.put(host[2])
        ag.attention(q, k, v)
        out, replay = library.captured(lambda: ag.attention(q, k, v))
        replay()
        assert_close(library.get(out), *host)
        with pytest.raises(ag.InputError, match="would run outside it"):
            other.captured(lambda: ag.attention(q, k, v))


def test_device_arrays_keep_the_order_of_calls_across_streams(library):
    host = halves(1, 2, 4, 16)
    q, k, v, lens = (ag.to_device(x, target="cuda") for x in (*host, [0]))
    for _ in range(3):
        cache = [ag.to_device(0 * x, target="cuda") for x in host[1:]]
        with library.side_stream() as first, library.side_stream() as second:
            stall(second)
            ag.append_kv(*cache, k, v, kv_lens=lens)
            with cupy.cuda.Stream(non_blocking=True):
                out = ag.attention(cupy.asarray(host[0]), *cache).get()
            stall(second)
            last = ag.attention(q, *cache)
        assert first != second
        cache[0].assign(0.0)
        assert_close(out, *host)
        assert_close(last.numpy(), *host)


class TestGraphs:
    @staticmethod
    def forget_programs():
        forget_replays()
        loading.load.cache_clear()
        loading.load_together.cache_clear()
        gc.collect()

    def test_only_what_a_graph_used_stays_loaded(self, library, monkeypatch):
        host, unloaded, unload = halves(1, 2, 40, 16), [], driver.cuLibraryUnload
        arrays = list(map(library.put, host))
        self.forget_programs()
        monkeypatch.setattr(driver, "cuLibraryUnload", lambda x: unloaded.append(unload(x)))
        schedule = ag.Schedule(family="mma")
        ag.attention(*arrays, schedule=schedule)
        ag.attention(*arrays, schedule=schedule, causal=True)

        def step():
            out = ag.attention(*arrays, schedule=schedule)
            self.forget_programs()
            return out

        out, replay = library.captured(step)
        self.forget_programs()
        assert unloaded == [(driver.CUresult.CUDA_SUCCESS,)]
        replay()
        assert_close(library.get(out), *host)

    def test_the_temporaries_of_a_graph_are_not_handed_out_again(self):
        arrays, lens = list(map(cupy.asarray, halves(2, 2, 40, 16))), cupy.array([7, 9], np.int64)
        ag.attention(*arrays, kv_lens=lens)
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            Cupy().captured(lambda: ag.attention(*arrays, kv_lens=lens))
        assert pool.used_bytes() == pool.total_bytes() > 0

    def test_a_host_array_is_refused(self, library):
        arrays = list(map(library.put, halves(1, 2, 40, 16)))
        ag.attention(*arrays, kv_lens=[7])
        with pytest.raises(ag.InputError, match="before the capture begins"):
            library.captured(lambda: ag.attention(*arrays, kv_lens=[7]))


def ok(result):
    assert result[0] == driver.CUresult.CUDA_SUCCESS
    return result[1] if result[1:] else None


def run_in_a_green_context(name):
    library, host = globals()[name](), halves(2, 8, 700, 64)
    arrays, ours = list(map(library.put, host)), [ag.to_device(x, target="cuda") for x in host]
    wanted = library.get(ag.attention(*arrays, causal=True))
    whole = ok(driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    share = ok(driver.cuDevSmResourceSplitByCount(1, whole, 0, 8))[0]
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = ok(driver.cuGreenCtxCreate(ok(driver.cuDevResourceGenerateDesc([share], 1)), 0, flags))
    context = ok(driver.cuCtxFromGreenCtx(green))
    launches, sheet = [], Launcher.sheet
    Launcher.sheet = lambda self, given, layouts, overrides: (
        launches.append(dict(overrides).get("multiprocessors"))
        or sheet(self, given, layouts, overrides)
    )

    ok(driver.cuCtxPushCurrent(context))
    outs = [ag.attention(*x, causal=True) for x in (arrays, host, ours)]
    outs.append(ag.attention(*arrays, causal=True, window=(700, 0)))
    outs[2] = outs[2].numpy()
    assert cupy.cuda.driver.ctxGetCurrent() == int(context)
    assert launches.count(share.sm.smCount) >= 2
    last = ag.attention(*ours, causal=True)
    ok(driver.cuCtxSynchronize())
    ok(driver.cuCtxPopCurrent())
    ok(driver.cuGreenCtxDestroy(green))

    for out in (library.get(outs[0]), outs[1], outs[2], library.get(outs[3]), last.numpy()):
        assert_close(out, *host, causal=True)
    np.testing.assert_array_equal(library.get(ag.attention(*arrays, causal=True)), wanted)


def test_a_green_context_stays_current_and_sizes_the_grid(library):
    run_alone(run_in_a_green_context, type(library).__name__)


def test_a_thread_without_a_context_is_left_without_one():
    """Going back to a device that was never in use would make a context on it."""
    host = halves(1, 2, 40, 16)
    arrays = list(map(cupy.asarray, host))

    def call():
        return ag.attention(*arrays, softcap=7.0), cupy.cuda.driver.ctxGetCurrent()

    out, context = ThreadPoolExecutor(1).submit(call).result()
    assert context == 0
    assert_close(out.get(), *host, softcap=7.0)


def test_a_chip_newer_than_nvrtc_runs_ptx(monkeypatch):
    if open_device("cuda").capability < 90:
        pytest.skip("needs a chip later than sm_89")
    monkeypatch.setattr(nvrtc, "_known_chips", lambda: [75, 80, 89])
    host = halves(1, 2, 40, 16)
    assert_close(ag.attention(*host, softcap=11.0, arch="sm_80"), *host, softcap=11.0)


def test_a_tile_whose_keys_are_all_hidden_ends():
    """For this kernel, ptxas lets a lane that arrives by a branch run on without its warp."""
    require("cuda", ("wgmma",))
    q, k, v = qkv(1, 4, 1, 256, dtype="bfloat16", keys=(1, 2, 46))
    rope = ag.Rope(style="half", base=5e5, dim=28, rotate="q")
    options = dict(mask=np.zeros(46, bool), kv_lens=[46], q_positions=[3], rope=rope)
    schedule = ag.Schedule(family="wgmma", tile_q=64, tile_kv=80, stages=3)
    out = ag.attention(q, k, v[..., :128], **options, schedule=schedule, target="cuda")
    assert not out.any()
