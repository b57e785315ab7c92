"""`attngen.torch` under torch.compile, torch.export and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks, create_block_mask

import attngen as ag
from attngen.torch import flex_attention
from attngen.torch import scaled_dot_product_attention as sdpa
from attngen.torch.ops import OPERATOR
from tests.integration.dense_attention import (
    assert_dense,
    assert_near,
    dense,
    on_cpu_only,
    on_cuda_only,
    qkv,
)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def backend_for(device):
    """Inductor takes long to compile for the CPU, so one test alone uses it there."""
    return CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


def documents_with_slopes(q, k, v, ids, slopes, reach):
    def mask_mod(b, h, q_idx, kv_idx):
        return (ids[q_idx] == ids[kv_idx]) & (q_idx - kv_idx < reach)

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.tanh(score / 5) * 5 + slopes[h, 0] * (kv_idx - q_idx).abs()

    return score_mod, and_masks(mask_mod, causal)


def tables(device, length):
    ids = torch.randint(3, (length,), device=device).sort().values
    return ids, -torch.rand(2, 1, device=device)


@pytest.mark.parametrize("by_token", [False, True])
def test_the_operator_keeps_torchs_rules(torch_device, by_token):
    arguments = (*qkv(torch_device), "", [], *[None] * 4, False, True, *[None] * 4, by_token, True)
    assert set(torch.library.opcheck(OPERATOR, arguments).values()) == {"SUCCESS"}


def test_sdpa_compiles_whole_for_any_length(torch_device):
    def layer(q, k, v):
        out = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
        return out.transpose(1, 2).view(*q.shape[:2], -1)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    # Calls of the backend do not count compilations here: Dynamo restarts once to fix dropout_p.
    for length, stance in ((70, "default"), (90, "fail_on_recompile"), (33, "fail_on_recompile")):
        q, k, v = (torch.randn(2, length, 2, 16, device=torch_device) for _ in "qkv")
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(q, k, v), layer(q, k, v))


def test_sdpa_with_a_mask_and_five_axes(torch_device):
    q, k, v = torch.randn(3, 2, 3, 2, 20, 16, device=torch_device)
    shown = torch.rand(3, 1, 20, 20, device=torch_device) < 0.7
    compiled = torch.compile(sdpa, fullgraph=True, backend=backend_for(torch_device))
    assert torch.equal(compiled(q, k, v, shown), sdpa(q, k, v, shown))


def test_functions_defined_inside_follow_their_tensors_and_numbers(torch_device):
    def layer(q, k, v, *captured):
        score_mod, mask_mod = documents_with_slopes(q, k, v, *captured)
        return flex_attention(q * 2, k, v, score_mod, mask_mod=mask_mod, return_lse=True)

    backend = backend_for(torch_device)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for length, reach in ((70, 20), (70, 20), (90, 9), (50, 31), (61, 5)):
        q, k, v = qkv(torch_device, length)
        captured = (*tables(torch_device, length), reach)
        wanted = dense(q * 2, k, v, *documents_with_slopes(q, k, v, *captured))
        for found, expected in zip(compiled(q, k, v, *captured), wanted, strict=True):
            assert_near(found, expected)
    assert backend.frame_count == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("wrap", [float, torch.tensor], ids=["bare", "as a tensor"])
def test_a_captured_float_that_changes(torch_device, backend, wrap):
    q, k, v = qkv(torch_device)
    compiled = torch.compile(flex_attention, fullgraph=True, backend=backend)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * wrap(factor)

    for factor in (0.5, 1.5, 0.25):  # noqa: B007
        assert_dense(compiled(q, k, v, score_mod), q, k, v, score_mod)


def test_a_block_mask_as_an_argument(torch_device):
    q, k, v = torch.stack(qkv(torch_device, 64))
    backend = backend_for(torch_device)
    compiled = torch.compile(flex_attention, fullgraph=True, backend=backend)
    block_mask = create_block_mask(causal, None, None, 64, 64, torch_device, BLOCK_SIZE=16)
    assert_dense(compiled(q, k, v, block_mask=block_mask), q, k, v, mask_mod=causal)
    block_mask.full_kv_num_blocks.zero_()
    out = compiled(q, k, v, block_mask=block_mask)
    assert_dense(out, q, k, v, mask_mod=lambda b, h, i, j: (i >= j) & (i // 16 == j // 16))
    assert backend.frame_count == 1


@on_cpu_only
def test_a_function_that_breaks_the_graph_still_runs(torch_device):
    q, k, v = qkv(torch_device)

    def mask_mod(b, h, q_idx, kv_idx):
        torch._dynamo.graph_break()
        return q_idx >= kv_idx

    compiled = torch.compile(flex_attention, backend="aot_eager")
    assert_dense(compiled(q, k, v, mask_mod=mask_mod), q, k, v, mask_mod=causal)


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        ids, slopes = tables(device, 70)
        self.ids, self.slopes = torch.nn.Buffer(ids), torch.nn.Parameter(slopes)

    def forward(self, q, k, v):
        score_mod, mask_mod = documents_with_slopes(q, k, v, self.ids, self.slopes, 20)
        return flex_attention(q, k, v, score_mod, mask_mod=mask_mod)


def test_an_exported_program_is_saved_and_loaded(torch_device, tmp_path):
    layer = Layer(torch_device)
    torch.export.save(torch.export.export(layer, tuple(qkv(torch_device))), tmp_path / "layer.pt2")
    q, k, v = qkv(torch_device)
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(q, k, v), layer(q, k, v))


def test_torch_func_never_gives_a_gradient_of_zero(torch_device):
    q, k, v = qkv(torch_device)
    for attention in (sdpa, torch.vmap(sdpa)):
        with pytest.raises(ag.UnsupportedError, match="has no backward pass"):
            torch.func.grad(lambda q, attention=attention: attention(q, k, v).sum())(q)
    # Attention that no gradient passes through is fine.
    slope = torch.func.grad(lambda x: (x * sdpa(q * 2, k, v)).sum())(q)
    assert torch.equal(slope, sdpa(q * 2, k, v))


def test_torch_func_is_refused_through_an_exported_program(torch_device):
    q, k, v = qkv(torch_device)
    layer = Layer(torch_device).requires_grad_(False)
    program = torch.export.export(layer, (q, k, v)).module()
    with pytest.raises(ag.UnsupportedError, match="has no backward pass"):
        torch.func.grad(lambda q: program(q, k, v).sum())(q)
    with pytest.raises(ag.UnsupportedError, match="has a tangent"):
        torch.func.jvp(lambda q: program(q, k, v), (q,), (q,))
    slope = torch.func.grad(lambda x: (x * program(q * 2, k, v)).sum())(q)
    assert torch.equal(slope, layer(q * 2, k, v))


@on_cuda_only
@pytest.mark.parametrize("q_len", [1, 300])
def test_a_cuda_graph_follows_its_tensors(torch_device, q_len):
    q, k, v = qkv(torch_device, q_len, 300, dim=64, dtype=torch.float16)
    ids, slopes = tables(torch_device, 300)
    score_mod, mask_mod = documents_with_slopes(q, k, v, ids, slopes, 100)
    block_mask = create_block_mask(causal, None, None, q_len, 300, torch_device)

    def step():
        return sdpa(q, k, v), flex_attention(q, k, v, score_mod, block_mask, mask_mod=mask_mod)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain, custom = step()
    for _ in range(2):
        for x, new in zip((q, k, ids, slopes), (-q, k.flip(2), *tables("cuda", 300)), strict=True):
            x.copy_(new)
        graph.replay()
        assert_dense(plain, q, k, v)
        assert_dense(custom, q, k, v, score_mod, mask_mod)


@on_cuda_only
@pytest.mark.parametrize("q_len", [1, 300])
def test_the_cuda_graphs_of_torch_compile(torch_device, q_len):
    def layer(q, k, v, *captured):
        score_mod, mask_mod = documents_with_slopes(q, k, v, *captured, 100)
        return flex_attention(sdpa(q, k, v), k, v, score_mod, mask_mod=mask_mod)

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        arguments = (*qkv("cuda", q_len, 3000, dim=64, dtype=torch.float16), *tables("cuda", 3000))
        assert torch.equal(compiled(*arguments), layer(*arguments))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
