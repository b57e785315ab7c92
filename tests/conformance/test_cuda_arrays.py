"""CuPy arrays on each CUDA family: views, streams, and what is and is not copied."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attngen as ag
from attngen.conformance.subject import SUBJECTS
from tests.support.backends import assert_close, qkv, require, require_subject

cupy = pytest.importorskip("cupy")


@pytest.fixture(params=[name for name in SUBJECTS if name.startswith("cuda-")])
def subject(request):
    return require_subject(request.param)


def on_gpu(*shape):
    return [cupy.asarray(x) for x in qkv(*shape, dtype="float16")]


def test_views_give_what_their_packed_copies_do(subject):
    q, k, v = on_gpu(2, 3, 150, subject.head_dim)
    shifted = cupy.concatenate([q.ravel()[:1], q.ravel()])[1:].reshape(q.shape)
    for views in (
        (q.transpose(1, 0, 2, 3).copy().transpose(1, 0, 2, 3), k[:, :, ::2], v[:, :, 75:]),
        (q, cupy.broadcast_to(k[:1, :1], k.shape), cupy.broadcast_to(v[:, :, :1], v.shape)),
        (shifted, k[:, :, ::-1], cupy.asfortranarray(v)),
    ):
        out = subject.attention(*views)
        assert isinstance(out, cupy.ndarray)
        np.testing.assert_array_equal(
            out.get(), subject.attention(*[x.copy() for x in views]).get()
        )


def test_slices_of_a_fused_buffer_are_read_in_place(subject):
    if subject.decodes:
        pytest.skip("its partial results would hide a copy")
    fused = cupy.stack(on_gpu(16, 512, 4, max(subject.head_dim, 64)), axis=2)
    q, k, v = (fused[:, :, i] for i in range(3))
    out, pool = cupy.empty(q.shape, q.dtype), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        subject.attention(q, k, v, layout="bshd", out=out)
    assert pool.total_bytes() <= 4096
    assert_close(out[:, :8].get(), q[:, :8].get(), k.get(), v.get(), layout="bshd")


def test_out_may_be_any_view_and_may_be_an_input(subject):
    q, k, v = on_gpu(2, 3, 300, subject.head_dim)
    wanted = subject.attention(q, k, v).get()
    for margin in (8, 1):
        frame = cupy.full((2, 3, 302, subject.head_dim + 2 * margin), 9, q.dtype)
        subject.attention(q, k, v, out=frame[:, :, 1:-1, margin:-margin])
        framed = np.pad(wanted, [(0, 0), (0, 0), (1, 1), (margin, margin)], constant_values=9)
        np.testing.assert_array_equal(frame.get(), framed)
    assert subject.attention(q, k, v, out=v) is v
    np.testing.assert_array_equal(v.get(), wanted)


def test_batch_stride_beyond_32_bits(subject):
    if cupy.cuda.Device().mem_info[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    q, k, v = on_gpu(5, 1, 40, subject.head_dim)
    memory = cupy.empty(4 * 2**30 + k[0].size, k.dtype)
    far = cupy.ndarray(k.shape, k.dtype, memory.data, (2**31, *k.strides[1:]))
    for b in range(5):
        far[b] = k[b]
    np.testing.assert_array_equal(
        subject.attention(q, far, v).get(), subject.attention(q, k, v).get()
    )


def test_index_arrays_of_any_integer_type(subject):
    q, k, v = on_gpu(2, 1, 40, subject.head_dim)
    wanted = subject.attention(q, k, v, kv_lens=[7, 40]).get()
    for dtype in (np.uint8, np.int64, np.uint32):
        out = subject.attention(q, k, v, kv_lens=cupy.asarray([7, 40], dtype))
        np.testing.assert_array_equal(out.get(), wanted)
    for lens in (np.int64([7, 2**32 + 1]), np.uint32([7, 2**31])):
        subject.attention(q, k, v, kv_lens=cupy.asarray(lens)).get()
        with pytest.raises(ag.InputError, match=r"earlier call.*kv_lens"):
            subject.attention(q, k, v)


def test_threads_on_their_own_streams(subject):
    q, k, v = on_gpu(4, 8, 700, subject.head_dim)
    kernel = subject.compile(dtype="float16", causal=True)
    wanted = kernel(q, k, v).get()

    def late_inputs(_):
        with cupy.cuda.Stream(non_blocking=True):
            late = cupy.zeros_like(q)
            cupy.ones(2**26).sum()  # keeps the stream busy, so a launch on another would run early
            late[...] = q
            return kernel(late, k, v).get()

    for out in ThreadPoolExecutor(4).map(late_inputs, range(8)):
        np.testing.assert_array_equal(out, wanted)


def test_arrays_on_another_target_are_refused():
    require("cuda")
    with pytest.raises(ag.InputError, match="arrays are on a cuda device"):
        ag.attention(*on_gpu(1, 4, 8), target="wgsl")


def test_a_captured_decode_step_replays_as_lengths_grow():
    require("cuda")
    q, k, v = on_gpu(2, 2, 300, 64)
    rope, table = ag.Rope(style="half", rotate="q"), cupy.arange(60, dtype=np.int32).reshape(2, -1)
    caches = [cupy.full((60, 2, 10, 64), np.nan, q.dtype) for _ in "kv"]
    new, lens = [x[:, :, :1].copy() for x in (q, k, v)], cupy.zeros(2, np.int32)

    def step():
        ag.append_kv(*caches, *new[1:], kv_lens=lens, page_table=table, rope=rope)
        cupy.add(lens, 1, out=lens)
        return ag.attention(new[0], *caches, kv_lens=lens, page_table=table, rope=rope)

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        outs = [step()]
        stream.begin_capture()
        out = step()
        graph = stream.end_capture()
        for i in range(1, 300):
            for slot, x in zip(new, (q, k, v), strict=True):
                slot[...] = x[:, :, i : i + 1]
            graph.launch()
            outs.append(out.copy())
        found = cupy.concatenate(outs, 2).get()
    assert_close(found, q, k, v, causal=True, rope=ag.Rope(style="half"))


def test_append_into_views_of_one_buffer():
    require("cuda")
    new = on_gpu(2, 2, 3, 16)[1:]
    for margin in (8, 1):
        fused = cupy.zeros((2, 2, 5, 2, 16 + margin), np.float16)
        ag.append_kv(*(fused[:, :, :, i, margin:] for i in (0, 1)), *new, kv_lens=[1, 1])
        wanted = np.pad(cupy.stack(new, 3).get(), [(0, 0), (0, 0), (1, 1), (0, 0), (margin, 0)])
        np.testing.assert_array_equal(fused.get(), wanted)
