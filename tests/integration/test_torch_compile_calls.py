"""attngen's own functions under torch.compile and torch.export."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import attngen as ag
from tests.integration.dense_attention import on_cpu_only, on_cuda_only, qkv
from tests.support.backends import assert_close, require

REACH = 5
ROTATING = ag.Spec(head_dim=16, rope=ag.Rope(style="half"))


def compiled(function, device, **options):
    """Inductor takes long to compile for the CPU, so one test alone uses it there."""
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    return torch.compile(function, fullgraph=True, backend=backend, **options), backend


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def python(code):
    require("wgsl")
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "imports", ["import torch, attngen as ag", "import attngen as ag; ag.attention; import torch"]
)
def test_nothing_needs_registering(imports):
    python(f"""{imports}
q = torch.randn(2, 9, 16)
found = torch.compile(lambda q: ag.attention(q, q, q), fullgraph=True, backend="aot_eager")(q)
assert torch.equal(found, ag.attention(q, q, q))""")


def test_eager_calls_do_not_import_dynamo():
    python("""import sys, attngen
attngen.attention, attngen.append_kv, attngen.merge_states
assert "torch" not in sys.modules
import torch, attngen.torch
q = torch.randn(1, 2, 9, 16)
attngen.torch.flex_attention(q, q, q, mask_mod=lambda b, h, i, j: i >= j)
assert "torch._dynamo" not in sys.modules""")


@on_cpu_only
def test_a_private_name_that_has_moved_is_named(torch_device, monkeypatch):
    monkeypatch.delitem(sys.modules, "attngen.torch.constants", raising=False)
    monkeypatch.delattr("torch._dynamo.source.ShapeEnvSource")
    with pytest.raises(Exception, match=r"has moved a private name.*ShapeEnvSource"):
        compiled(ag.attention, torch_device)[0](*qkv(torch_device))


def test_lengths_offsets_and_scales_do_not_recompile(torch_device):
    def layer(q, k, v, lens, offset, scale):
        options = dict(kv_lens=lens, q_offset=offset, scale=scale, causal=True, window=(9, 0))
        return ag.attention(q + 1, k, v, softcap=4.0, sinks=[0.5, 1.5], **options)

    function, _ = compiled(layer, torch_device, dynamic=True)
    for length, stance in ((70, "default"), (90, "fail_on_recompile")):
        q, k, v = qkv(torch_device, length // 10, length)
        lens = torch.full(q.shape[:1], length - 3, device=torch_device)
        with torch.compiler.set_stance(stance):
            found = function(q, k, v, lens, length - 20, 0.3)
        assert_same(found, layer(q, k, v, lens, length - 20, 0.3))


def decoder(device):
    rope = ag.Rope(style="half", rotate="q")
    table = torch.tensor([[3, 0], [1, 2]], device=device)

    def step(cache, q, k, v, lens):
        ag.append_kv(cache[0], cache[1], k, v, kv_lens=lens, page_table=table, rope=rope)
        lens += 1
        return ag.attention(q, cache[0], cache[1], kv_lens=lens, page_table=table, rope=rope)

    return step


def assert_decodes(function, device):
    caches = [torch.zeros(2, 4, 2, 4, 16, device=device) for _ in "ab"]
    lens = [torch.tensor([0, 2], device=device) for _ in "ab"]
    for x in (caches[0], lens[0]):
        torch._dynamo.mark_static_address(x)
    for _ in range(5):
        token = torch.randn(3, 2, 2, 1, 16, device=device)
        found = function(caches[0], *token, lens[0])
        assert_same(found, decoder(device)(caches[1], *token, lens[1]))
    assert_same(*caches)
    assert caches[0].count_nonzero() == 5 * token[1:].numel()


def test_a_paged_decode_step_under_inductor(torch_device):
    assert_decodes(torch.compile(decoder(torch_device), fullgraph=True), torch_device)


@on_cuda_only
def test_a_paged_decode_step_in_cuda_graphs(torch_device):
    torch._dynamo.utils.counters.clear()
    step = torch.compile(decoder(torch_device), fullgraph=True, mode="reduce-overhead")
    assert_decodes(step, torch_device)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_out_is_written_in_place(torch_device):
    q, k, v = qkv(torch_device)
    out = torch.zeros_like(q)
    function, _ = compiled(ag.attention, torch_device)
    assert function(q, k, v, out=out, causal=True) is out
    assert_close(out.cpu(), q, k, v, causal=True)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_states_are_made_and_merged(torch_device, layout):
    def halves(q, k, v):
        axis = layout.index("s")
        parts = [
            ag.attention_state(q, *pair, layout=layout)
            for pair in zip(k.chunk(2, axis), v.chunk(2, axis), strict=True)
        ]
        out, lse = ag.merge_states(parts)
        return ag.merge_states([(out * 2, lse + 1)])

    q, k, v = (x.transpose(1, 2) if layout == "bshd" else x for x in qkv(torch_device))
    found, wanted = compiled(halves, torch_device)[0](q, k, v), halves(q, k, v)
    assert_same(tuple(found), tuple(wanted))
    assert found.layout == layout


def test_kernels(torch_device):
    def layer(kernel, q, k, v, ids):
        out, lse = kernel.state(q, k, v, inputs={"document_ids": ids})
        return kernel(out, k, v, inputs={"document_ids": ids}, scale=0.5), lse

    function, _ = compiled(layer, torch_device)
    arguments = (*qkv(torch_device), torch.arange(70, device=torch_device) // 20)
    fields = dict(mask_mod=ag.variants.documents(), inputs={"document_ids": ag.Input("int32", 1)})
    for causal in (False, True):
        spec = ag.Spec(head_dim=16, causal=causal, **fields)
        kernel = ag.compile(spec, arch="sm_80" if torch_device == "cuda" else "portable")
        assert_same(function(kernel, *arguments), layer(kernel, *arguments))


def test_settings_made_inside(torch_device):
    schedule = ag.Schedule(decode=False)

    def layer(q, k, v, ids, slopes, reach):
        def score_mod(score, b, h, q_idx, kv_idx, gain=2.0, *, slopes):
            return np.tanh(score) * gain + slopes[h] * np.minimum(q_idx - kv_idx, reach)

        def near(reach, b, h, q_idx, kv_idx):
            return abs(q_idx - kv_idx) < reach

        first = ag.attention(
            *(q, k, v),
            mask_mod=ag.variants.documents(),
            score_mod=score_mod,
            inputs={"document_ids": ids, "slopes": slopes},
            rope=ag.Rope(style="half", scaling=ag.scaling.Linear(factor=2)),
        )
        return ag.attention(first, k, v, mask_mod=partial(near, reach), schedule=schedule)

    function, _ = compiled(layer, torch_device)
    ids, slopes = torch.arange(70, device=torch_device) // 20, torch.rand(2, device=torch_device)
    for reach in (3, 8, 20):
        arguments = (*qkv(torch_device), ids, slopes, reach)
        assert_same(function(*arguments), layer(*arguments))


@on_cpu_only
def test_what_a_function_captures_is_never_stale(torch_device, monkeypatch):
    config, extra = SimpleNamespace(reach=1), 0

    def outside(b, h, q_idx, kv_idx):
        return abs(q_idx - kv_idx) < config.reach + extra

    def layer(q, k, v, score_mod):
        def mask_mod(b, h, q_idx, kv_idx):
            return outside(b, h, q_idx, kv_idx) | (kv_idx < REACH)

        return ag.attention(q, k, v, mask_mod=mask_mod, score_mod=score_mod)

    function, backend = compiled(layer, torch_device)

    def check(compilations, max_bias=8.0):
        arguments = (*qkv(torch_device), ag.variants.alibi(2, max_bias=max_bias))
        assert_same(function(*arguments), layer(*arguments))
        assert backend.frame_count == compilations

    check(1)
    check(1)
    check(2, max_bias=2.0)
    config.reach = 9
    check(3)
    extra = 4
    check(4)
    monkeypatch.setitem(globals(), "REACH", 30)
    check(5)


@on_cpu_only
@pytest.mark.parametrize("kind", ["attribute", "item", "cell", "global", "unread"])
def test_a_captured_value_that_the_compiled_code_changes(torch_device, kind, monkeypatch):
    monkeypatch.setitem(globals(), "REACH", 1)
    config, items, extra = torch.nn.Module(), [0], 0
    config.reach = config.calls = 0

    def mask_mod(b, h, q_idx, kv_idx):
        return abs(q_idx - kv_idx) < config.reach + items[0] + extra + REACH

    def layer(q, k, v):
        global REACH
        nonlocal extra
        config.calls += 1
        if kind == "attribute":
            config.reach += 10
        if kind == "item":
            items[0] += 10
        if kind == "cell":
            extra += 10
        if kind == "global":
            REACH += 10
        return ag.attention(q, k, v, mask_mod=mask_mod)

    q, k, v = qkv(torch_device)
    function = torch.compile(layer, backend="eager", fullgraph=kind == "unread")
    for _ in range(2):
        assert_close(function(q, k, v), q, k, v, mask_mod=mask_mod)


@on_cpu_only
def test_masks_combined_inside_break_the_graph(torch_device):
    def layer(q, k, v, ids):
        both = ag.variants.and_masks(ag.variants.documents(), ag.variants.chunks(32))
        return ag.attention(q, k, v, mask_mod=both, inputs={"document_ids": ids})

    arguments = (*qkv(torch_device), torch.arange(70) // 20)
    assert_same(torch.compile(layer, backend="eager")(*arguments), layer(*arguments))


def test_packed_sequences_with_tables_of_rope(torch_device):
    rope = ag.Rope(style="interleaved")

    def layer(q, starts, cos, sin):
        options = dict(cu_seqlens_q=starts, cu_seqlens_kv=starts, rope=rope, rope_tables=(cos, sin))
        return tuple(ag.attention_state(q, q, q, layout="bshd", causal=True, **options))

    given = (torch.randn(30, 2, 16), [0, 11, 30], *rope.tables(30, 16))
    arguments = [torch.as_tensor(x, device=torch_device) for x in given]
    assert_same(compiled(layer, torch_device)[0](*arguments), layer(*arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(torch_device, tmp_path, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return ag.attention(q, k, v, causal=True, score_mod=ag.variants.alibi(2))

    arguments = tuple(qkv(torch_device))
    torch.export.save(torch.export.export(Layer(), arguments, strict=strict), tmp_path / "a.pt2")
    assert_same(torch.export.load(tmp_path / "a.pt2").module()(*arguments), Layer()(*arguments))


@on_cpu_only
def test_what_is_no_operator_runs_between_graphs(torch_device):
    def layer(q):
        held = ag.to_device(q * 2, target="wgsl")
        return ag.attention(held, held, held), ag.reference(q * 2, q * 2, q * 2)

    q = qkv(torch_device)[0]
    found, wanted = torch.compile(layer, backend="eager")(q)
    np.testing.assert_array_equal(wanted, layer(q)[1])
    assert_close(found.numpy(), q * 2, q * 2, q * 2)
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"attngen\.to_device is no operator"):
        compiled(layer, torch_device)[0](q)


@on_cpu_only
@pytest.mark.parametrize(
    "call",
    [
        lambda q: ag.reference(q, q, q),
        lambda q: ag.reference_backward(q, q, q, q),
        lambda q: ag.attention(*[ag.to_device(q, target="wgsl")] * 3),
        lambda q: ag.emit(ROTATING),
    ],
)
def test_nothing_below_a_skipped_frame_is_traced(torch_device, call):
    """Dynamo skips a frame that holds no tensor, and from then on that code's every frame."""
    traced = []

    def backend(graph, inputs):
        traced.extend(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return graph.forward

    def layer(q):
        held = ag.to_device(q * 2, target="wgsl")
        return ag.attention(held, held, held), call(q * 2)

    torch.compiler.reset()
    torch.compile(layer, backend=backend)(qkv(torch_device)[0])
    assert any("q * 2" in trace for trace in traced)
    assert not [trace for trace in traced if str(Path(ag.__file__).parent) in trace]


@on_cpu_only
@pytest.mark.parametrize("fullgraph", [False, True])
def test_mistakes_are_named(torch_device, fullgraph):
    q, k, v = qkv(torch_device)
    for options, message in (
        (dict(casual=True), "Unknown keyword 'casual'"),
        (dict(mask_mod=lambda b, h, i, j: i + j), "mask_mod must give a bool"),
        (dict(bias=torch.zeros(70, 70, requires_grad=True), out=q), "has no backward pass"),
    ):
        torch.compiler.reset()
        function = torch.compile(ag.attention, fullgraph=fullgraph, backend="aot_eager")
        with (
            torch.enable_grad(),
            pytest.raises(Exception if fullgraph else ag.Error, match=message),
        ):
            function(q, k, v, **options)
