"""Quantized and latent caches against gguf and transformers, and on torch's tensors."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

import attngen as ag
from attngen.oracle.caches import dequantized, quantized
from tests.support.backends import assert_close, qkv, require

BLOCKS = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}
TARGETS = ["wgsl", "cuda"]


def rows():
    """With a block of zeros, a step that is subnormal in float16, and ties."""
    q, k, v = qkv(1, 2, 3, 96, keys=(1, 2, 40))
    k[0, 0, 0, :32], k[0, 0, 1] = 0, 1e-3 * k[0, 0, 1]
    v[0, 0, 0, :32], v[0, 0, 1, :32] = np.arange(32) / 2 - 8, [127, *np.arange(31) - 9.5]
    v[0, 0, 2, :2] = -9, 9
    return q, k, v


@pytest.mark.parametrize("kv_dtype", BLOCKS)
def test_the_oracle_agrees_with_gguf(kv_dtype):
    for x in rows():
        blocks = gguf.quantize(x, BLOCKS[kv_dtype])
        np.testing.assert_array_equal(quantized(x, kv_dtype), blocks)
        wanted = gguf.dequantize(blocks, BLOCKS[kv_dtype])
        np.testing.assert_array_equal(dequantized(blocks, kv_dtype), wanted)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kv_dtype", BLOCKS)
def test_kernels_read_and_write_the_blocks_of_gguf(kv_dtype, target):
    require(target)
    q, *floats = rows()
    blocks = [gguf.quantize(x, BLOCKS[kv_dtype]) for x in floats]
    out = ag.attention(q, *blocks, kv_dtype=kv_dtype, target=target)
    assert_close(out, q, *(gguf.dequantize(x, BLOCKS[kv_dtype]) for x in blocks))
    caches = [np.full_like(x, 0xAA) for x in blocks]
    ag.append_kv(*caches, *floats, kv_lens=[0], kv_dtype=kv_dtype, target=target)
    np.testing.assert_array_equal(caches, blocks)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("compiled", [False, True])
def test_torch_tensors(target, compiled):
    require(target)
    device = "cuda" if target == "cuda" else "cpu"
    q, new, _ = (torch.from_numpy(x).to(device, torch.bfloat16) for x in qkv(2, 1, 3, 64))
    cache = torch.zeros(2, 1, 8, 64, device=device).to(torch.float8_e4m3fn)
    scale, lens = torch.ones(2, 1, 8, 1, device=device), torch.tensor([0, 4], device=device).int()

    def step(q, new, cache, scale, lens):
        shared = dict(k_scale=scale, target=target)
        ag.append_kv(cache, None, new, None, kv_lens=lens, compute_scales=True, **shared)
        return ag.attention(q, cache, None, v_head_dim=32, kv_lens=lens + 3, **shared) * 1

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    out = run(q, new, cache, scale, lens)
    wanted_scale = new[1].float().abs().amax(-1, keepdim=True) / 448
    torch.testing.assert_close(scale[1, :, 4:7], wanted_scale)
    keys = cache.float() * scale
    torch.testing.assert_close(keys[1, :, 4:7], new[1].float(), rtol=2**-4, atol=1e-4)
    assert_close(out.float().cpu(), q, keys, keys[..., :32], kv_lens=lens + 3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rank", "interleaved"), [(512, True), (24, False)])
@torch.no_grad()
def test_absorbed_decoding_is_deepseek_v3s_attention(target, rank, interleaved):
    require(target)
    yarn = dict(rope_type="yarn", rope_theta=1e4, factor=40.0, mscale=1.0, mscale_all_dim=1.0)
    config = DeepseekV3Config(
        hidden_size=48,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=None,
        kv_lora_rank=rank,
        rope_interleave=interleaved,
        rope_parameters=yarn | dict(original_max_position_embeddings=16),
        max_position_embeddings=640,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    block, x = deepseek.DeepseekV3Attention(config, 0), 3 * torch.randn(1, 12, 48)
    turns = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(12)[None])
    wanted = block(x, turns, torch.full((12, 12), -torch.inf).triu(1))[0]

    spec = ag.from_config(config, absorbed=True, layout="bshd", takes=("kv_lens",))
    assert (spec.head_dim, spec.v_head_dim, spec.q_heads_per_kv) == (rank + 64, rank, 4)
    rope = replace(spec.rope, rotate="q")
    kernel = ag.compile(replace(spec, rope=rope), target=target)
    to_keys, to_values = block.kv_b_proj.weight.view(4, 256, rank).split(128, dim=1)
    plain, turning = block.q_proj(x).view(1, 12, 4, 192).split([128, 64], dim=-1)
    q = torch.cat([torch.einsum("bthd,hdr->bthr", plain, to_keys), turning], dim=-1)
    latent, turning = block.kv_a_proj_with_mqa(x)[:, :, None].split([rank, 64], dim=-1)
    k = torch.cat([block.kv_a_layernorm(latent), turning], dim=-1)
    cache = ag.to_device(np.zeros((1, 12, 1, rank + 64)), target=target)
    for first, end in ((0, 9), (9, 10), (10, 12)):
        new = np.s_[:, first:end]
        ag.append_kv(cache, None, k[new], None, kv_lens=[first], rope=rope, layout="bshd")
        out = torch.from_numpy(kernel(q[new], cache, None, kv_lens=[end]).numpy().copy())
        found = block.o_proj(torch.einsum("bthr,hdr->bthd", out, to_values).flatten(2))
        torch.testing.assert_close(found, wanted[new], rtol=1e-4, atol=1e-5)


def test_only_a_latent_model_is_absorbed():
    with pytest.raises(ag.UnsupportedError, match="no latent cache"):
        ag.from_config(dict(model_type="llama"), absorbed=True)
