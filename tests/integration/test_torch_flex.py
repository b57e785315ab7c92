"""`attngen.torch.flex_attention` and `flex_spec` against dense evaluation."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask

import attngen as ag
from attngen.expr.node import walk
from attngen.torch import block_lists, flex_attention, flex_spec, ops
from tests.integration.dense_attention import (
    assert_dense,
    assert_near,
    dense,
    kernels_compiled,
    on_cpu_only,
    qkv,
)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def odd_keys(b, h, q_idx, kv_idx):
    return kv_idx % 2 == 1


def from_kinds(kinds, size, mask_mod, lengths):
    """A BlockMask whose blocks are hidden (0), partial (1) or full (2), and its pairs."""
    lists = [
        part
        for listed in ((kinds == 1).int(), (kinds == 2).int())
        for part in (listed.sum(-1).int(), listed.argsort(-1, descending=True).int())
    ]
    pairs = kinds.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
    pairs = pairs[..., : lengths[0], : lengths[1]]
    rows, columns = (torch.arange(n, device=kinds.device) for n in lengths)
    shown = mask_mod(0, 0, rows[:, None], columns) if mask_mod else True
    block_mask = BlockMask.from_kv_blocks(*lists, size, mask_mod, lengths)
    return block_mask, (pairs == 2) | ((pairs == 1) & shown)


@pytest.mark.parametrize("lengths", [(40, 150), (150, 40), (1, 70)], ids=str)
def test_indices_start_at_zero(torch_device, lengths):
    q, k, v = qkv(torch_device, *lengths)
    assert_dense(flex_attention(q, k, v, mask_mod=causal), q, k, v, mask_mod=causal)


def test_groups_shared_keys_scale_and_lse(torch_device):
    q, k, v = qkv(torch_device, heads=4, kv_heads=2)
    k, v = k[:1], v[:1]

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where(kv_idx <= q_idx + b, score + h * (kv_idx % 3), -torch.inf)

    wanted, wanted_lse = dense(q * 2, k, v, score_mod)
    out, lse = flex_attention(q, k, v, score_mod, None, 0.5, True, True)
    assert_near(out, wanted)
    assert_near(lse, wanted_lse)
    request = AuxRequest(lse=True)
    _, aux = flex_attention(q, k, v, score_mod, scale=0.5, enable_gqa=True, return_aux=request)
    assert torch.equal(aux.lse, lse)


def test_captured_tensors_change_without_a_new_kernel(torch_device):
    q, k, v = qkv(torch_device)
    ids = torch.arange(70, device=torch_device) // 30
    slopes = torch.rand(2, device=torch_device).half()

    def check():
        def mask_mod(b, h, q_idx, kv_idx):
            return ids[q_idx] == ids[kv_idx]

        def score_mod(score, b, h, q_idx, kv_idx):
            return score + slopes[h].float() * (kv_idx % 4)

        out = flex_attention(q, k, v, score_mod, mask_mod=mask_mod)
        assert_dense(out, q, k, v, score_mod, mask_mod)
        return kernels_compiled()

    kernels = check()
    ids[50:] = 7
    assert check() == kernels
    ids, slopes = ids % 2, -slopes
    assert check() == kernels


def test_a_number_that_keeps_changing_stops_compiling(torch_device):
    q, k, v = qkv(torch_device, 1, 70)

    def mask_mod(b, h, q_idx, kv_idx):
        return kv_idx - 2 < q_idx + position

    kernels = []
    for position in range(30, 40):  # noqa: B007
        assert_dense(flex_attention(q, k, v, mask_mod=mask_mod), q, k, v, mask_mod=mask_mod)
        kernels.append(kernels_compiled())
    assert kernels[3] == kernels[-1]


@pytest.mark.parametrize("mask_mod", [None, odd_keys], ids=["alone", "with a function"])
def test_block_lists_are_honoured(torch_device, mask_mod):
    q, k, v = qkv(torch_device, 70, 90)
    kinds = torch.randint(3, (2, 2, 5, 3), device=torch_device)
    block_mask, shown = from_kinds(kinds, (16, 32), mask_mod, (70, 90))
    assert_dense(flex_attention(q, k, v, block_mask=block_mask), q, k, v, mask=shown)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=lambda x: x.__name__)
def test_writes_to_block_lists_are_seen(torch_device, mode):
    q, k, v = qkv(torch_device, 64)
    with mode():
        block_mask = create_block_mask(causal, None, None, 64, 64, torch_device, BLOCK_SIZE=16)
        assert_dense(flex_attention(q, k, v, block_mask=block_mask), q, k, v, mask_mod=causal)
        block_mask.full_kv_num_blocks.zero_()
        out = flex_attention(q, k, v, block_mask=block_mask)
    assert_dense(out, q, k, v, mask_mod=lambda b, h, i, j: (i >= j) & (i // 16 == j // 16))


def test_a_row_of_a_block_mask_decodes_and_an_adjusted_one_prefills(torch_device):
    q, k, v = qkv(torch_device)
    whole = create_block_mask(causal, None, None, 70, 70, torch_device, BLOCK_SIZE=16)
    wanted = dense(q, k, v, mask_mod=causal)[0]
    # Whole blocks: torch 2.11 rounds an adjusted mask's lengths up to those, and refuses others.
    start = [x[:, :, :32] for x in (q, k, v)]
    assert_near(flex_attention(*start, block_mask=whole._adjust(32, 32)), wanted[:, :, :32])
    position = torch.tensor([20], device=torch_device)
    for _ in range(3):
        row = whole[:, :, position // 16]
        row.mask_mod, row.seq_lengths = lambda b, h, i, j: i + position[0] >= j, (1, 70)
        assert_near(flex_attention(q[:, :, position], k, v, block_mask=row), wanted[:, :, position])
        position.add_(22)


def test_vmap_over_a_captured_tensor(torch_device):
    q, k, v = qkv(torch_device)

    def biased(bias):
        return flex_attention(q, k, v, lambda score, b, h, q_idx, kv_idx: score + bias[b, kv_idx])

    biases = torch.randn(3, 2, 70, device=torch_device)
    assert torch.equal(torch.vmap(biased)(biases), torch.stack([biased(x) for x in biases]))


def test_lists_are_left_out_only_where_they_add_nothing():
    def is_left_out(block_mask):
        mask_mod = block_lists.mask_of(block_mask, (2, 2, 300, 300), torch.device("cpu"))
        return mask_mod is block_mask.mask_mod

    def window(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (q_idx - kv_idx < 100 + 50 * b)

    assert is_left_out(create_block_mask(causal, None, None, 300, 300, "cpu"))
    assert is_left_out(create_block_mask(window, 2, None, 300, 300, "cpu", BLOCK_SIZE=32))
    assert not is_left_out(create_block_mask(window, 1, None, 300, 300, "cpu", BLOCK_SIZE=32))
    all_full = torch.full((1, 1, 3, 3), 2)
    assert not is_left_out(from_kinds(all_full, (128, 128), causal, (300, 300))[0])


def test_a_block_mask_and_a_function_both_count(torch_device):
    q, k, v = qkv(torch_device)
    block_mask = create_block_mask(causal, None, None, 70, 70, torch_device)
    out = flex_attention(q, k, v, block_mask=block_mask, mask_mod=odd_keys)
    assert_dense(out, q, k, v, mask_mod=and_masks(causal, odd_keys))


def test_what_cannot_be_done_is_refused(torch_device):
    q, k, v = qkv(torch_device)
    block_mask = create_block_mask(causal, None, None, 70, 70, torch_device)
    for options, message in (
        (dict(block_mask=create_block_mask(causal, 1, 1, 90, 90, torch_device)), "does not fit"),
        (dict(block_mask=create_block_mask(causal, 3, 1, 70, 70, torch_device)), "does not fit"),
        (dict(block_mask=block_mask[0]), "sliced BlockMask"),
        (dict(block_mask=causal), "must be a BlockMask"),
        (dict(mask_mod=lambda b, h, i, j: i - j), "must give a bool"),
        (dict(score_mod=causal), r"score_mod\(score, b, h, q_idx, kv_idx\)"),
        (dict(return_aux=AuxRequest(max_scores=True)), "max_scores"),
    ):
        with pytest.raises(ag.Error, match=message):
            flex_attention(q, k, v, **options)
    with pytest.raises(ag.InputError, match="enable_gqa"):
        flex_attention(q, k[:, :1], v[:, :1])


def test_a_captured_parameter_is_never_detached(torch_device):
    q, k, v = qkv(torch_device)
    learned = torch.nn.Parameter(torch.rand(2, device=torch_device))
    heads = torch.arange(2, device=torch_device)[:, None, None]
    for score_mod in (lambda s, b, h, i, j: s * learned[h], lambda s, b, h, i, j: s * learned[0]):
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(flex_attention(q, k, v, score_mod).sum(), learned)
            scores = score_mod(q @ k.mT / q.shape[-1] ** 0.5, 0, heads, 0, 0)
            (wanted,) = torch.autograd.grad((scores.softmax(-1) @ v).sum(), learned)
        torch.testing.assert_close(gradient, wanted, rtol=1e-3, atol=1e-3)


@on_cpu_only
def test_a_spec_names_its_tables_and_runs_from_its_json(torch_device):
    q, k, v = qkv(torch_device, 40, 70)
    slopes, doc_start = torch.rand(2), torch.arange(40) // 10 * 10

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.tanh(score) + slopes[h] * (kv_idx - q_idx)

    def mask_mod(b, h, q_idx, kv_idx):
        return kv_idx >= doc_start[q_idx]

    spec, tables = flex_spec(score_mod, mask_mod=mask_mod, head_dim=16)
    assert spec.inputs == {"slopes": ag.Input("float32", 1), "docstart": ag.Input("int32", 1)}
    assert "read_in_slopes" in ag.emit(spec, target="wgsl").source
    kernel = ag.compile(ag.Spec.from_json(spec.to_json()), target="wgsl")
    assert_dense(kernel(q, k, v, inputs=tables, q_offset=0), q, k, v, score_mod, mask_mod)


def test_a_spec_of_a_block_mask():
    spec, tables = flex_spec(block_mask=create_block_mask(causal, None, None, 300, 300, "cpu"))
    assert (spec, tables) == (ag.Spec(mask_mod=causal), {})


@on_cpu_only
def test_the_manual(torch_device, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["out"].isfinite().all()
    assert list(tmp_path.glob("kernels/*.wgsl"))
    assert names["model"].config._attn_implementation == "attngen"
    assert names["text"].startswith("The capital of France is Paris")
    assert [len(x.generated_tokens) for x in names["results"].values()] == [2, 2]


@pytest.mark.parametrize("backend", [None, "eager"])
def test_tables_keep_their_wide_types_their_shapes_and_their_direct_indices(
    torch_device, backend, monkeypatch
):
    """The checks for tables that are too short or too wide rest on all three."""
    ids = torch.arange(70, device=torch_device).expand(2, -1)
    times = torch.arange(70, device=torch_device).double()
    slopes = torch.ones((), device=torch_device).half().expand(2)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + slopes[h.long()] * (ids[b][q_idx.to(torch.int64)] > times[kv_idx])

    given = {}
    monkeypatch.setattr(ops.ATTENTION, "run", lambda x: given.update(x) or [x["q"] * 0])
    function = torch.compile(flex_attention, backend=backend) if backend else flex_attention
    function(*qkv(torch_device), score_mod)
    tables = given["inputs"]
    assert {
        (tables[x.value].dtype, tables[x.value].shape, *(index.value for index in x.args))
        for x in walk(given["score_mod"].node)
        if x.op == "lookup"
    } == {
        (torch.int64, (2, 70), "b", "q_idx"),
        (torch.float64, (70,), "kv_idx"),
        (torch.float32, (2,), "h"),
    }
