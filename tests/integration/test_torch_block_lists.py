"""`flex_attention` follows a BlockMask's own tensors, however they lie."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import attngen as ag
from attngen.torch import block_lists, flex_attention, flex_spec, ops
from tests.integration.dense_attention import assert_dense, assert_near, dense, on_cpu_only, qkv

LENGTHS = (70, 600)
NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def odd_keys(b, h, q_idx, kv_idx):
    return kv_idx % 2 == 1


def drawn(device, *shape):
    """Counts and entries. Some of each are out of range, and some entries repeat."""
    counts = torch.randint(-1, shape[-1] + 2, shape[:-1], dtype=torch.int32)
    return [counts.to(device), torch.randint(-2, 22, shape, dtype=torch.int32).to(device)]


def mask_of(lists, size=(16, 32), mask_mod=odd_keys):
    """torch's own constructors would index by the entries."""
    one = torch.ones(1, 1, 1, 1, dtype=torch.int32)
    block_mask = BlockMask.from_kv_blocks(one[0], one - 1, BLOCK_SIZE=size, mask_mod=mask_mod)
    vars(block_mask).update(zip(NAMES, lists, strict=True), seq_lengths=LENGTHS)
    return block_mask


def pairs_of(block_mask):
    lengths, device = block_mask.seq_lengths, block_mask.kv_indices.device
    rows, keys = (torch.arange(n, device=device) for n in lengths)

    def listed(counts, entries):
        if counts is None:
            return False
        is_used = torch.arange(entries.shape[-1], device=device) < counts[..., None]
        names_key = torch.where(is_used, entries, -1)[..., None] == keys // block_mask.BLOCK_SIZE[1]
        return names_key.any(-2)[..., rows // block_mask.BLOCK_SIZE[0], :]

    lists = [getattr(block_mask, name) for name in NAMES]
    shown = create_mask(block_mask.mask_mod, 1, 2, *lengths, device)
    return listed(*lists[2:]) | (listed(*lists[:2]) & shown)


FORMS = {
    "compact": lambda new: new(2, 2, 5, 3) + new(2, 2, 5, 4),
    "strided": lambda new: [x.transpose(0, 1)[:, :, ::2] for _ in "pf" for x in new(2, 2, 12, 3)],
    "shared": lambda new: new(1, 2, 5, 3) + new(1, 1, 5, 3),
    "expanded": lambda new: [
        x.expand(2, 2, *x.shape[2:]) for x in new(2, 1, 5, 3) + new(1, 2, 5, 3)
    ],
    "no leading axes": lambda new: new(5, 3) + new(5, 3),
    "no full list": lambda new: [*new(2, 2, 5, 6), None, None],
    "no room in one": lambda new: new(2, 2, 5, 0) + new(2, 2, 5, 3),
    "no room in either": lambda new: new(2, 2, 5, 0) + new(2, 2, 5, 0),
    "64 bits": lambda new: [x.long() for x in new(2, 2, 5, 3) + new(2, 2, 5, 3)],
}


@pytest.mark.parametrize("form", FORMS)
def test_lists_in_any_form(torch_device, form):
    q, k, v = qkv(torch_device, *LENGTHS)
    block_mask = mask_of(FORMS[form](lambda *shape: drawn(torch_device, *shape)))
    assert_dense(flex_attention(q, k, v, block_mask=block_mask), q, k, v, mask=pairs_of(block_mask))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients(torch_device, backend):
    inputs = [x.requires_grad_() for x in qkv(torch_device, *LENGTHS)]
    block_mask = mask_of(drawn(torch_device, 2, 2, 5, 3) + drawn(torch_device, 2, 2, 5, 4))
    # Every row sees a key, so that the dense gradients are finite.
    block_mask.full_kv_num_blocks.clamp_(min=1)
    block_mask.full_kv_indices[..., 0].fill_(7)
    function = torch.compile(flex_attention, backend=backend) if backend else flex_attention
    with torch.enable_grad():
        found = torch.autograd.grad(function(*inputs, block_mask=block_mask).sin().sum(), inputs)
        loss = dense(*inputs, mask=pairs_of(block_mask))[0].sin().sum()
        for pair in zip(found, torch.autograd.grad(loss, inputs), strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("mode", ["eager", "inference", "compiled"])
def test_the_kernel_is_given_the_lists_themselves(torch_device, mode, monkeypatch):
    given, function = {}, flex_attention
    monkeypatch.setattr(ops.ATTENTION, "run", lambda x: given.update(x) or [x["q"] * 0])
    if mode == "compiled":
        function = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    with torch.inference_mode(mode == "inference"):
        lists = drawn(torch_device, 2, 2, 5, 3) + drawn(torch_device, 2, 2, 5, 4)
        function(*qkv(torch_device, *LENGTHS), block_mask=mask_of(lists))
    assert {x.data_ptr() for x in given["inputs"].values()} == {x.data_ptr() for x in lists}


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_function_meets_other_block_sizes(torch_device, dynamic):
    q, k, v = qkv(torch_device, *LENGTHS)
    function = torch.compile(flex_attention, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for size, width in (((16, 32), 3), ((32, 48), 4), ((32, 64), 6)):
        lists = drawn(torch_device, 2, 2, 5, width) + drawn(torch_device, 2, 2, 5, width)
        block_mask = mask_of(lists, size)
        assert_dense(function(q, k, v, block_mask=block_mask), q, k, v, mask=pairs_of(block_mask))


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(("width", "has_trees"), [(4, True), (40, False)])
def test_short_lists_of_many_blocks_keep_few_marks(torch_device, mode, width, has_trees):
    q, k, v = qkv(torch_device, 70, 4200)
    lists = drawn(torch_device, 2, 2, 5, width) + drawn(torch_device, 2, 2, 5, width)
    block_mask = mask_of([x * 50 if x.ndim == 4 else x for x in lists], (16, 4))
    block_mask.seq_lengths, function = (70, 4200), flex_attention
    if mode == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_dense(function(q, k, v, block_mask=block_mask), q, k, v, mask=pairs_of(block_mask))
    assert ("child_of" in ag.emit(flex_spec(None, block_mask)[0], arch="sm_90").source) == has_trees


def test_one_boundless_block(torch_device):
    q, k, v = qkv(torch_device, *LENGTHS)
    counts = torch.tensor([[[1], [0]]], dtype=torch.int32, device=torch_device)
    block_mask = mask_of([counts, 0 * counts[..., None], None, None], (2**30, 2**30))
    assert_dense(flex_attention(q, k, v, block_mask=block_mask), q, k, v, mask=pairs_of(block_mask))


@on_cpu_only
def test_a_spec_of_lists_runs_from_its_json(torch_device):
    q, k, v = qkv(torch_device, *LENGTHS)
    block_mask = mask_of(drawn(torch_device, 2, 2, 5, 3) + drawn(torch_device, 2, 2, 5, 4))
    spec, tables = flex_spec(block_mask=block_mask, head_dim=16)
    assert tables.keys() == {*NAMES}
    assert all(tables[name] is getattr(block_mask, name) for name in NAMES)
    kernel = ag.compile(ag.Spec.from_json(spec.to_json()), target="wgsl")
    assert_dense(kernel(q, k, v, inputs=tables, q_offset=0), q, k, v, mask=pairs_of(block_mask))
    assert ag.verify(kernel).ok


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: (i >= j) & (i - j < 40 + 30 * h),
        lambda b, h, i, j: (i // 16 + j // 32) % 4 == 0,
    ],
    ids=["window", "stripes"],
)
def test_any_change_to_what_lists_show_defeats_the_proof(mask_mod):
    def is_left_out(block_mask):
        found = block_lists.mask_of(block_mask, (1, 2, *LENGTHS), torch.device("cpu"))
        return found is block_mask.mask_mod

    block_mask = create_block_mask(mask_mod, 1, 2, *LENGTHS, "cpu", BLOCK_SIZE=(16, 32))
    shown, rng = create_mask(mask_mod, 1, 2, *LENGTHS, "cpu"), np.random.default_rng(0)
    assert is_left_out(block_mask)
    changes = 0
    for name in NAMES * 25:
        tensor = getattr(block_mask, name)
        place = tuple(rng.integers((1, 2, 5, 2)[: tensor.ndim]))
        before, tensor[place] = int(tensor[place]), int(rng.integers(-1, 20))
        is_changed = not torch.equal(pairs_of(block_mask), shown)
        assert not (is_changed and is_left_out(block_mask))
        changes, tensor[place] = changes + is_changed, before
    assert changes > 20


def test_the_proof_at_a_million_tokens_holds_no_table_of_blocks():
    rows = torch.arange(8192, dtype=torch.int32)[None, None, :, None]
    lists = [torch.ones_like(rows[..., 0]), rows, None, None]
    block_mask = mask_of(lists, (128, 128), lambda b, h, i, j: i // 128 == j // 128)
    block_mask.seq_lengths = (2**20, 2**20)
    tracemalloc.start()
    found = block_lists.mask_of(block_mask, (1, 1, 2**20, 2**20), torch.device("cpu"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found is block_mask.mask_mod
    assert peak < 8192**2 // 8


def test_transformers_keeps_documents_apart_under_lists(torch_device):
    model_attention = pytest.importorskip("attngen.torch.model_attention")
    q, k, v = qkv(torch_device, LENGTHS[1], batch=1)
    block_mask = mask_of(
        drawn(torch_device, 1, 2, 5, 9) + drawn(torch_device, 1, 2, 5, 9), (128, 32)
    )
    block_mask.seq_lengths = (600, 600)
    starts = torch.tensor([0, 250, 600], dtype=torch.int32, device=torch_device)
    out, _ = model_attention.attention_forward(
        torch.nn.Module(), q, k, v, block_mask, cu_seq_lens_q=starts, cu_seq_lens_k=starts
    )
    ids = torch.arange(600, device=torch_device) >= 250
    assert_dense(out.transpose(1, 2), q, k, v, mask=pairs_of(block_mask) & (ids[:, None] == ids))
