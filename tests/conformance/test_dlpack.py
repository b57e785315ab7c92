"""Arrays known only through DLPack: a bare wrapper, and JAX's where it is installed."""

import os
import threading
import weakref

import numpy as np
import pytest

import attngen as ag
from tests.support.backends import assert_close, qkv, require

# Otherwise each test process would take three quarters of the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Foreign:
    """On CUDA it has a stream of its own, as another library would."""

    def __init__(self, array, stream=None):
        self._array, self._stream = array, stream

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        if self._stream is None:
            return self._array.__dlpack__(**options)
        with self._stream:
            return self._array.__dlpack__(**options)


@pytest.fixture
def cupy():
    require("cuda")
    return pytest.importorskip("cupy")


def keep_busy(cupy):
    """The current stream, for about half a second."""
    source = """extern "C" __global__ void spin() {
      for (long long start = clock64(); clock64() - start < 1000000000;) {}
    }"""
    cupy.RawKernel(source, "spin")((1,), (1,), ())


def test_any_array_of_a_call_may_be_foreign():
    q, k, v = qkv(2, 2, 9, 8)
    rope, lens, ids = ag.Rope(style="half"), np.int32([9, 4]), np.arange(9) // 3

    def options(given):
        return dict(
            kv_lens=given(lens),
            rope=rope,
            rope_tables=tuple(map(given, rope.tables(9, 8))),
            mask_mod=ag.variants.documents(),
            inputs={"document_ids": given(ids)},
            q_offset=0,
        )

    out = ag.attention(*map(Foreign, (q, k, v)), **options(Foreign), target="wgsl")
    assert_close(out, q, k, v, **options(np.asarray))
    wanted = ag.reference(q, k, v, **options(np.asarray))
    np.testing.assert_array_equal(ag.reference(Foreign(q), k, v, **options(Foreign)), wanted)


def test_what_cannot_be_done_with_one_is_named():
    class Elsewhere(Foreign):
        def __dlpack_device__(self):
            return 8, 0

    q, k, v = qkv(1, 4, 8)
    with pytest.raises(ag.InputError, match="out belongs to a library"):
        ag.attention(q, k, v, out=Foreign(q.copy()))
    with pytest.raises(ag.InputError, match="v_cache belongs to a library"):
        ag.append_kv(k, Foreign(v), q, q, kv_lens=[0])
    with pytest.raises(ag.UnsupportedError, match="k is on DLPack's device 8"):
        ag.attention(q, Elsewhere(k), v)


def test_cuda_inputs_are_read_in_place_after_their_own_stream(cupy):
    q, k, v = (cupy.asarray(x) for x in qkv(2, 4, 2048, 64, dtype="float16"))
    wanted, late, out = ag.attention(q, k, v).get(), cupy.zeros_like(k), cupy.empty_like(q)
    ag.attention(Foreign(q), Foreign(late), Foreign(v), out=out).get()
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        keep_busy(cupy)
        late[...] = k
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        ag.attention(Foreign(q), Foreign(late, theirs), Foreign(v), out=out)
    assert not theirs.done
    assert pool.total_bytes() < k.nbytes
    np.testing.assert_array_equal(out.get(), wanted)


def test_a_cuda_input_lives_until_the_kernel_ends(cupy):
    q, k, v = (cupy.asarray(x) for x in qkv(2, 40, 16, dtype="float16"))
    wanted = ag.attention(q, Foreign(k), v).get()
    temporary, freed = k.copy(), threading.Event()
    weakref.finalize(temporary, freed.set)
    keep_busy(cupy)
    out = ag.attention(q, Foreign(temporary), v)
    del temporary
    assert not freed.is_set()
    np.testing.assert_array_equal(out.get(), wanted)
    assert freed.wait(30)


def test_a_capture_is_refused(cupy):
    q = cupy.zeros((1, 4, 8), np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ag.UnsupportedError, match="before the capture"):
            ag.attention(Foreign(q), q, q)
        stream.end_capture()


@pytest.mark.wide
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_jax(platform, dtype):
    require("wgsl" if platform == "cpu" else "cuda")
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {platform} device")
    arrays, lens = qkv(2, 2, 70, 32, dtype=dtype), np.int32([70, 33])
    q, k, v, kv_lens = jax.device_put([*arrays, lens], device)
    # Of temporaries, which JAX has yet to compute and is then free to drop.
    states = [ag.attention_state(q * 1, k * 1, v * 1, kv_lens=kv_lens) for _ in range(3)]
    for out, lse in states:
        assert out.devices() == lse.devices() == {device}
        assert_close(out, *arrays, kv_lens=lens, lse=np.asarray(lse))
    merged = ag.merge_states(states[:2], layout="bhsd")
    assert isinstance(merged.out, jax.Array)
    np.testing.assert_allclose(merged.lse, np.asarray(lse) + np.log(2), atol=1e-5)
    with pytest.raises(ag.InputError, match=r"outside of jax\.jit"):
        jax.jit(ag.attention)(q, k, v)
