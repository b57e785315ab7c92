"""torch tensors in and out."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention

import attngen as ag
from tests.support.backends import assert_close, require


@pytest.fixture
def cuda():
    require("cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_in_tensors_out(torch_device, dtype):
    q, k, v = (
        torch.randn(2, 150, n, 64).to(torch_device, dtype).transpose(1, 2) for n in (4, 2, 2)
    )
    options = dict(causal=True, kv_lens=torch.tensor([150, 77], device=torch_device))
    out, lse = ag.attention_state(q, k, v, **options)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert out.device == lse.device == q.device
    assert_close(out.float().cpu(), q, k, v, lse=lse.cpu().numpy(), **options)


def test_the_oracle_agrees_with_pytorch():
    q, k, v = (torch.randn(2, n, 70, 16, dtype=torch.float64) for n in (4, 2, 2))
    mask, bias = torch.rand(70, 70) < 0.5, torch.randn(4, 70, 70).double()
    for ours, theirs in (
        (dict(causal=True), dict(is_causal=True)),
        (dict(mask=mask, scale=0.1), dict(attn_mask=mask, scale=0.1)),
        (dict(bias=bias), dict(attn_mask=bias)),
    ):
        wanted = scaled_dot_product_attention(q, k, v, enable_gqa=True, **theirs)
        torch.testing.assert_close(torch.from_numpy(ag.reference(q, k, v, **ours)), wanted)


def test_out_is_written_in_place(torch_device):
    q = torch.randn(2, 40, 16, device=torch_device)
    out = torch.empty_like(q)
    assert ag.attention(q, q, q, out=out) is out
    assert_close(out.cpu(), q, q, q)


def test_a_replayed_call_drops_no_derivative(torch_device):
    q = torch.randn(1, 4, 8, device=torch_device, requires_grad=True)
    # After this, a call like it is replayed.
    assert_close(ag.attention(q, q, q).cpu(), q, q, q)
    with torch.enable_grad():
        assert ag.attention(q, q, q).requires_grad
    with forward_ad.dual_level(), pytest.raises(ag.UnsupportedError, match="k has a tangent"):
        ag.attention(q, forward_ad.make_dual(q, torch.ones_like(q)), q)


def test_vmap_is_left_to_the_operator(torch_device):
    q = torch.randn(2, 1, 4, 8, device=torch_device)
    with pytest.raises(ag.UnsupportedError, match=r"inside torch\.vmap.*attngen\.torch"):
        torch.vmap(ag.attention)(q, q, q)


def test_memory_beyond_the_arrays_does_not_grow_with_the_square(cuda):
    q, k, v = torch.randn(1, 32768, 3, 2, 64, device="cuda", dtype=torch.bfloat16).unbind(2)
    out = torch.empty(q.shape, dtype=q.dtype, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ag.attention(q, k, v, layout="bshd", causal=True, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 1024


def test_kernels_run_on_the_callers_stream(cuda):
    q = torch.randn(2, 4, 300, 64, device="cuda", dtype=torch.float16)
    wanted = ag.attention(q, q, q).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(q)
        torch.cuda._sleep(50_000_000)  # A launch on another stream would read the zeros.
        late.copy_(q)
        assert torch.equal(ag.attention(late, late, late).cpu(), wanted)


def test_a_decode_step_never_waits_and_replays_in_a_graph(cuda):
    q, k, v = torch.randn(3, 2, 4, 5000, 64, device="cuda", dtype=torch.bfloat16)
    q, lens = q[:, :, :1], torch.tensor([1, 2], device="cuda")
    kernel = ag.compile(ag.Spec(dtype="bfloat16", takes=("kv_lens",)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernel(q, k, v, kv_lens=lens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel(q, k, v, kv_lens=lens)
    for growth in (1, 70, 4900):
        lens += growth
        graph.replay()
        assert_close(out.float().cpu(), q, k, v, kv_lens=lens)


def test_device_arrays_follow_torchs_stream(cuda):
    q, k, v = torch.randn(3, 1, 2, 1, 64, device="cuda")
    *caches, lens = (ag.to_device(x, target="cuda") for x in (*torch.zeros(2, 1, 2, 4, 64), [0]))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for turn in range(3):
            torch.cuda._sleep(20_000_000)  # Work on another stream would overtake.
            ag.append_kv(*caches, k, v * turn, kv_lens=lens)
            lens.assign(turn + 1)
            for query in (q, ag.to_device(q, target="cuda")):
                out = ag.attention(query, *caches, kv_lens=lens)
                found = out.cpu() if query is q else torch.from_numpy(out.numpy())
                torch.testing.assert_close(found, v.cpu() * turn / 2)
