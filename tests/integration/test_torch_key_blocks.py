"""`key_blocks` with torch: under torch.compile and autograd, and in a model of transformers."""

import pytest
import torch
import transformers

import attngen as ag
from attngen.torch import model_indices
from tests.integration.test_torch_models import batch, pair_of


@torch.enable_grad()
def test_compiled_whole_and_differentiated(torch_device):
    q, k, v = (torch.randn(1, 2, 40, 16, device=torch_device, requires_grad=True) for _ in "qkv")

    def picks(q, k):
        return (q @ k.unflatten(2, (10, 4)).mean(3).mT).topk(3).indices

    def sparse(q, k, v):
        return ag.attention(q, k, v, key_blocks=picks(q, k), block_size=(1, 4))

    listed = (picks(q, k)[..., None] == torch.arange(40, device=torch_device) // 4).any(3)
    dense = (q @ k.mT / 4).masked_fill(~listed, -torch.inf).softmax(-1) @ v
    found = torch.compile(sparse, fullgraph=True, backend="aot_eager")(q, k, v)
    results = [(x, *torch.autograd.grad(x.square().sum(), (q, k, v))) for x in (found, dense)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@torch.enable_grad()
def test_deepseek_v32_agrees_with_eager(torch_device, monkeypatch):
    sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=32, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, q_lora_rank=16, kv_lora_rank=16)
    sizes |= dict(qk_nope_head_dim=8, qk_rope_head_dim=8, v_head_dim=8, initializer_range=0.3)
    sizes |= dict(index_topk=5, index_head_dim=16, index_n_heads=16, pad_token_id=0)
    model, eager = pair_of(
        lambda **options: transformers.AutoModelForCausalLM.from_config(
            transformers.DeepseekV32Config(**sizes, eos_token_id=None), **options
        ).to(torch_device)
    )
    schedules, real = [], model_indices.attention
    monkeypatch.setattr(
        model_indices,
        "attention",
        lambda *x, **o: schedules.append("schedule" in o) or real(*x, **o),
    )
    inputs = batch(torch_device, "1" * 21, "0" * 10 + "1" * 11)
    options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    found, wanted = (x.generate(**inputs, **options, do_sample=False) for x in (model, eager))
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)
    # The prompt goes by tiles, and each later token gathers its keys.
    assert schedules == [True] * 2 + [False] * 4

    inputs = batch(torch_device, "1" * 21)
    for x in (model, eager):
        x(**inputs, labels=inputs["input_ids"]).loss.backward()
    found, wanted = (x.model.layers[0].self_attn.kv_b_proj.weight.grad for x in (model, eager))
    assert wanted.abs().max() > 1e-3
    assert found.cpu().numpy() == pytest.approx(wanted.cpu().numpy(), abs=1e-4)
