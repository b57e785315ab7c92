"""Every mask and score function of the attn-gym package, unchanged, against dense evaluation."""

import numpy as np
import pytest
import torch
from attn_gym import masks, mods
from attn_gym.masks import vsa
from attn_gym.masks.causal import create_causal_block_mask_fast
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import attngen as ag
from attngen.torch import flex_attention
from tests.integration.dense_attention import assert_dense, on_cpu_only, qkv

BATCH, HEADS, LENGTH, TILE = 2, 2, 256, 32


def offsets():
    return torch.tensor([0, 50, 57, 190, LENGTH])


def top_tiles():
    return torch.rand(BATCH, HEADS, LENGTH // TILE, LENGTH // TILE).topk(3).indices


def tile_sizes():
    return torch.tensor([32, 20, 32, 32, 1, 32, 7, 32])


def tree():
    parents = [0, *(node // 3 for node in range(LENGTH - 1))]
    return masks.build_tree_ancestor_matrix(parents, torch.get_default_device())


MASKS = {
    "batchify_mask_mod": lambda f: f(masks.causal_mask, 50),
    "causal_mask": lambda f: f,
    "generate_block_diffusion_mask": lambda f: f(LENGTH // 2, 16),
    "generate_dilated_sliding_window": lambda f: f(40, 3),
    "generate_doc_mask_mod": lambda f: f(masks.causal_mask, offsets()),
    "generate_global_sliding_window": lambda f: f(20, torch.rand(LENGTH) < 0.03),
    "generate_jetspec_training_mask_mod": lambda f: f(30, 16),
    "generate_jetspec_tree_causal_mask_mod": lambda f: f(30, tree()),
    "generate_morton_natten": lambda f: f(16, 16, 5, 5),
    "generate_natten": lambda f: f(16, 16, 5, 3),
    "generate_packed_causal_doc_mask_mod": lambda f: f(offsets()),
    "generate_prefix_lm_mask": lambda f: f(70),
    "generate_shared_prefix_mask_mod": lambda f: f(offsets(), torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": lambda f: f(40),
    "generate_spatial_head_mask_mod": lambda f: f(16, 4, 60, 1, True, 16),
    "generate_sta_mask_mod_2d": lambda f: f((12, 20), (4, 12), (4, 4), 10),
    "generate_sta_mask_mod_3d": lambda f: f((6, 4, 10), (2, 4, 6), (2, 2, 2), 10),
    "generate_temporal_head_mask_mod": lambda f: f(16, 4, 60, 1),
    "generate_tiled_natten": lambda f: f(16, 16, 5, 5, 4, 4),
    "generate_vision_cross_attention_mask_mod": lambda f: f(
        torch.tensor([[0, 60], [40, 100], [100, 200], [220, LENGTH]]), LENGTH // 4
    ),
    "generate_vsa_mask_mod": lambda f: f(top_tiles(), TILE, tile_sizes()),
    "generate_vsa_padding_mask_mod": lambda f: f(tile_sizes(), TILE),
}
PAIRS = (BATCH, LENGTH, LENGTH)
SCORE_MODS = {
    "generate_activation_score_mod": lambda f: f(),
    "generate_alibi_bias": lambda f: f(HEADS),
    "generate_graphormer_edge_bias": lambda f: f(
        torch.randn(HEADS, 3, 4), torch.randint(4, (*PAIRS, 3)), torch.randint(4, PAIRS)
    ),
    "generate_graphormer_spatial_bias": lambda f: f(torch.randn(HEADS, 6), torch.randint(6, PAIRS)),
    "generate_mla_rope_score_mod": lambda f: f(
        torch.randn(BATCH, HEADS, LENGTH, 8), torch.randn(BATCH, 1, LENGTH, 8), HEADS, 0.3
    ),
    "generate_sandwich_bias": lambda f: f(HEADS, LENGTH, 16, torch.get_default_device()),
    "generate_tanh_softcap": lambda f: f(2),
    "generate_tanh_softcap approximately": lambda f: f(3, approx=True),
}


def made(makers, name, device):
    name_in_gym = name.split()[0]
    home = next(module for module in (masks, vsa, mods) if hasattr(module, name_in_gym))
    with torch.device(device):
        return makers[name](getattr(home, name_in_gym))


def inputs(device):
    """On CUDA, those that the tensor cores take."""
    options = dict(dim=64, dtype=torch.float16) if device == "cuda" else dict(dim=8)
    return qkv(device, LENGTH, batch=BATCH, heads=HEADS, **options)


def test_none_is_left_out():
    offered = {name for module in (masks, vsa, mods) for name in dir(module)}
    assert {name for name in offered if name.startswith("generate_")} <= {*MASKS, *SCORE_MODS}


@pytest.mark.parametrize("name", MASKS)
def test_mask(torch_device, name):
    q, k, v = inputs(torch_device)
    mask_mod = made(MASKS, name, torch_device)
    shown = create_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, torch_device)
    assert 0 < shown.float().mean() < 1
    block_mask = create_block_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, torch_device)
    assert_dense(flex_attention(q, k, v, block_mask=block_mask), q, k, v, mask=shown)


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mod(torch_device, name):
    q, k, v = inputs(torch_device)
    score_mod = made(SCORE_MODS, name, torch_device)
    assert_dense(flex_attention(q, k, v, score_mod), q, k, v, score_mod)


@on_cpu_only
@pytest.mark.parametrize("name", [*MASKS, *SCORE_MODS])
def test_torch_compile_gives_the_operator_the_same_function(torch_device, name, monkeypatch):
    def record(q, k, v, functions, tables, *rest):
        mod = getattr(ag.Spec.from_json(functions), role)
        arrays = {name: table.numpy() for name, table in zip(mod.tables, tables, strict=True)}
        indices = np.ix_(*map(range, (BATCH, HEADS, LENGTH, LENGTH)))
        results.append(mod(*[0.5] * (role == "score_mod"), *indices, **arrays))
        return q.clone(), None

    results, (role, makers) = (
        [],
        ("mask_mod", MASKS) if name in MASKS else ("score_mod", SCORE_MODS),
    )
    monkeypatch.setattr("attngen.torch.ops._launch", record)
    arguments, options = inputs(torch_device), {role: made(makers, name, torch_device)}
    flex_attention(*arguments, **options)
    torch.compile(flex_attention, fullgraph=True, backend="aot_eager")(*arguments, **options)
    np.testing.assert_array_equal(results[0], results[1], strict=True)


def test_block_masks_built_from_lists(torch_device):
    q, k, v = inputs(torch_device)
    with torch.device(torch_device):
        tiles, sizes = top_tiles(), tile_sizes()
    block_mask = masks.create_vsa_block_mask(tiles, TILE, LENGTH // TILE, sizes)
    mask_mod = masks.generate_vsa_mask_mod(tiles, TILE, sizes)
    assert_dense(flex_attention(q, k, v, block_mask=block_mask), q, k, v, mask_mod=mask_mod)
    block_mask = create_causal_block_mask_fast(None, None, LENGTH, LENGTH, q.device, TILE)
    out = flex_attention(q, k, v, block_mask=block_mask)
    assert_dense(out, q, k, v, mask_mod=masks.causal_mask)
