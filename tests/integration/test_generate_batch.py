"""The continuous batching of transformers on attngen, against eager generation."""

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import cache_allocators

import attngen.torch
from tests.integration.dense_attention import on_cpu_only
from tests.integration.test_torch_models import CONFIGS, SMALL, pair_of

NEW_TOKENS = 5
LATENT = dict(kv_lora_rank=16, q_lora_rank=None, qk_rope_head_dim=8, qk_nope_head_dim=8)
MORE = {
    "deepseek": lambda: transformers.DeepseekV3Config(
        **SMALL | dict(num_key_value_heads=4, head_dim=8), **LATENT, v_head_dim=8
    ),
    "diffllama": lambda: transformers.DiffLlamaConfig(**SMALL),
}


def models_of(name, device):
    make, config = transformers.AutoModelForCausalLM.from_config, (CONFIGS | MORE)[name]
    return pair_of(lambda **options: make(config(), **options).to(device))


def prompts_of(*lengths):
    """They share their first pages, which transformers then stores once."""
    shared = torch.randint(1, 99, (9,)).tolist()
    return [(shared + torch.randint(1, 99, (n,)).tolist())[:n] for n in lengths]


def generated(model, prompts, **settings):
    settings = dict(page_size=4, num_blocks=64, max_batch_tokens=24) | settings
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings, return_logprobs=True),
    )
    assert len(results) == len(prompts)
    return list(results.values())


def assert_as_eager(results, eager, prompts):
    for result, prompt in zip(results, prompts, strict=True):
        assert result.error is None
        tokens = torch.tensor([prompt + result.generated_tokens], device=eager.device)
        best = eager(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert best.indices.tolist() == result.generated_tokens
        assert len(result.logprobs) == NEW_TOKENS
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        # Decoding outgrows the block table, and batches are padded as they are for CUDA graphs.
        dict(max_blocks_per_request=4, max_requests_per_batch=3, padded=True),
        dict(use_cuda_graph=False, max_batch_tokens=128),
    ],
    ids=["chunked", "padded", "whole prompts"],
)
def test_llama_is_read_in_place(torch_device, monkeypatch, settings):
    kind, settings = cache_allocators.FullAttentionCacheAllocator, dict(settings)
    update = kind.update

    def write_only(allocator, k, v, layer, reads, writes):
        assert not reads.numel()
        return update(allocator, k, v, layer, reads, writes)

    monkeypatch.setattr(kind, "update", write_only)
    if settings.pop("padded", False):
        runner = transformers.generation.continuous_batching.model_runner.ModelRunner
        monkeypatch.setattr(runner, "pad_inputs", property(bool, lambda *_: None), raising=False)
    (model, eager), prompts = models_of("llama", torch_device), prompts_of(30, 1, 13, 17, 12)
    assert_as_eager(generated(model, prompts, **settings), eager, prompts)
    assert model.config._attn_implementation == "attngen"


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek"])
def test_windows_caps_sinks_and_latents(torch_device, name):
    (model, eager), prompts = models_of(name, torch_device), prompts_of(30, 3, 13)
    # Experts in float32 read their routing back, which no graph can.
    settings = {} if name == "gemma2" else dict(use_cuda_graph=False)
    assert_as_eager(generated(model, prompts, **settings), eager, prompts)


@on_cpu_only
def test_a_compiled_model(torch_device):
    attngen.torch.register_transformers()  # A second time changes nothing.
    (model, eager), prompts = models_of("llama", torch_device), prompts_of(5, 3)
    compiled = transformers.CompileConfig(backend="eager", mode="default", fullgraph=False)
    assert_as_eager(generated(model, prompts, decode_compile_config=compiled), eager, prompts)


def test_other_implementations_are_left_alone(torch_device):
    (_, eager), prompts = models_of("llama", torch_device), prompts_of(30, 3)
    assert_as_eager(generated(eager, prompts), eager, prompts)


def test_a_model_that_changes_what_it_cached_is_refused():
    model, _ = models_of("diffllama", "cpu")
    assert "changes its keys or values" in generated(model, prompts_of(30))[0].error
