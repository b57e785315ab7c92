"""`from_config` and RoPE against transformers' own code, on tiny random models."""

import copy
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import attngen as ag
from attngen.spec.configs import from_config, layer_kinds
from attngen.spec.configs.models import MODELS, TOWERS

FULL, SLIDING = "full_attention", "sliding_attention"
LENGTH = 37
NEAR = np.arange(LENGTH)
SPREAD = np.sort(np.random.default_rng(0).choice(3000, LENGTH, replace=False))
ORIGINAL = dict(original_max_position_embeddings=256)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0) | ORIGINAL
YARN = dict(type="yarn", factor=16.0) | ORIGINAL
MSCALES = dict(mscale=0.7, mscale_all_dim=1.3)
LINEAR = dict(rope_type="linear", factor=4.0)


def longrope(pairs, name="longrope"):
    short, long = (np.linspace(1, last, pairs).tolist() for last in (2, 30))
    return dict(type=name, short_factor=short, long_factor=long) | ORIGINAL


def their_config(model_type, **keys):
    # transformers writes into the dictionaries that it is given.
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))


SCHEDULES = {
    "plain": None,
    "linear": LINEAR,
    "llama3": LLAMA3,
    "llama3-step": LLAMA3 | dict(high_freq_factor=1.0),
    "yarn": YARN,
    "yarn-untruncated": YARN | dict(truncate=False, beta_fast=16.0, beta_slow=2.0),
    "yarn-short": YARN | dict(original_max_position_embeddings=16),
    "yarn-mscales": YARN | MSCALES,
    "yarn-one-mscale": YARN | dict(mscale=0.7),
    "yarn-magnitude": YARN | MSCALES | dict(attention_factor=1.5),
    "yarn-implied-factor": YARN | dict(factor=None),
    "longrope": longrope(32),
    "longrope-factor": longrope(32) | dict(factor=4.0),
    "longrope-magnitude": longrope(32) | dict(attention_factor=1.5),
    "proportional": dict(rope_type="proportional", partial_rotary_factor=0.25, factor=2.0),
}


@pytest.mark.parametrize("length", [256, 257], ids=["short", "long"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_frequencies_and_tables(schedule, length):
    keys = dict(head_dim=64, rope_theta=5e4, rope_scaling=SCHEDULES[schedule])
    rotary = LlamaRotaryEmbedding(their_config("llama", **keys))
    want = rotary(torch.zeros(1), torch.arange(length)[None])
    rope = from_config(dict(model_type="llama", **keys)).rope
    np.testing.assert_allclose(rope.inv_freq(64, length=length), rotary.inv_freq, rtol=2e-6)
    cos, sin = rope.tables(length, 64)
    assert cos[0, 0] == pytest.approx(rotary.attention_scaling)
    np.testing.assert_allclose([cos, sin], torch.cat(want)[..., :32], atol=1e-4)


SIZES = dict(hidden_size=96, num_attention_heads=6, num_hidden_layers=2)
GROUPED = SIZES | dict(num_key_value_heads=2)
SMALL_HEADS = GROUPED | dict(head_dim=32)
WINDOWED = SMALL_HEADS | dict(sliding_window=11)
QWEN = WINDOWED | dict(use_sliding_window=True, max_window_layers=1)
GEMMA3 = WINDOWED | dict(sliding_window_pattern=2, query_pre_attn_scalar=20)
GEMMA4 = WINDOWED | dict(global_head_dim=64, num_global_key_value_heads=1)
PHI = GROUPED | ORIGINAL | dict(partial_rotary_factor=0.75, max_position_embeddings=4096)
DEEPSEEK = SIZES | dict(num_key_value_heads=6, qk_nope_head_dim=24, qk_rope_head_dim=16)
LLAMA4 = dict(attention_chunk_size=10, floor_scale=8, no_rope_layers=[1, 0], attn_scale=0.3)
IMAGES = SIZES | dict(image_size=24, patch_size=4)

CASES = {
    "llama": GROUPED | dict(rope_theta=5e5, rope_scaling=LLAMA3),
    "llama4_text": SMALL_HEADS | LLAMA4 | dict(rope_scaling=LLAMA3),
    "mistral": WINDOWED,
    "ministral": WINDOWED | dict(layer_types=[FULL, SLIDING]),
    "mixtral": GROUPED,
    "qwen2": QWEN | dict(rope_scaling=YARN),
    "qwen2_moe": QWEN,
    "qwen3": QWEN,
    "qwen3_moe": QWEN,
    "gemma": SMALL_HEADS,
    "gemma2": WINDOWED | dict(query_pre_attn_scalar=20, attn_logit_softcapping=2.0),
    "gemma3_text": GEMMA3 | dict(rope_scaling=LINEAR, rope_local_base_freq=500.0),
    "gemma3_text-bidirectional": GEMMA3 | dict(use_bidirectional_attention=True),
    "gemma4_text": GEMMA4 | dict(attention_k_eq_v=True),
    "gemma4_unified_text": GEMMA4,
    "phi3": PHI | dict(rope_scaling=longrope(6, "su"), sliding_window=11),
    "phi4_multimodal": PHI | dict(rope_scaling=longrope(6)),
    "gpt_oss": WINDOWED,
    "deepseek_v3": DEEPSEEK | dict(v_head_dim=20, rope_scaling=YARN | MSCALES),
    "deepseek_v3-half": DEEPSEEK | dict(v_head_dim=20, rope_interleave=False),
    "gpt_neox": SIZES | dict(rotary_pct=0.5, rotary_emb_base=700.0),
    "gptj": dict(n_embd=96, n_head=6, n_layer=1, rotary_dim=8, n_positions=3000),
    "bloom": dict(n_embed=96, n_head=6, n_layer=1),
    "mpt": dict(d_model=96, n_heads=6, n_layers=1, attn_config=dict(softmax_scale=0.2)),
    "modernbert": SIZES | dict(local_attention=11, local_rope_theta=500.0, rope_scaling=LINEAR),
    "vit": IMAGES,
    "dinov2": IMAGES,
    "dinov2_with_registers": IMAGES,
    "siglip_vision_model": IMAGES,
    "siglip_text_model": SIZES,
    "siglip2_vision_model": SIZES | dict(patch_size=4, num_patches=36),
    "siglip2_text_model": SIZES,
}
# What attention does not depend on, made small.
TINY_TOWER = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2)
UNRELATED = dict(
    vocab_size=64,
    vocab_size_per_layer_input=64,
    pad_token_id=0,
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"], 16),
    shared_expert_intermediate_size=16,
    vision_config=TINY_TOWER | dict(num_hidden_layers=1),
    audio_config=TINY_TOWER | dict(num_blocks=1, nemo_conv_channels=16),
)


class Layer(NamedTuple):
    """Unrotated q, k and v, and the output, all in "bhsd"."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    sinks: torch.Tensor | None = None


def build(model_type, keys):
    torch.manual_seed(0)
    config = their_config(model_type, **UNRELATED, **keys)
    config._attn_implementation = "eager"
    name = type(config).__name__.replace("Config", "Model")
    model = getattr(transformers, name)(config).eval().requires_grad_(False)
    # The usual initial weights give scores so small that a wrong one would hardly show.
    for name, weight in model.named_parameters():
        if weight.ndim == 2 or name.endswith("sinks"):
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return model


def forward(model, positions):
    if model.config.model_type == "siglip2_vision_model":
        model(torch.randn(1, 36, 48), torch.ones(1, 36), torch.tensor([[6, 6]]))
    elif model.main_input_name == "pixel_values":
        model(torch.randn(1, 3, 24, 24))
    else:
        tokens = torch.randint(1, 64, (1, LENGTH))
        given = {} if positions is NEAR else dict(position_ids=torch.tensor(positions)[None])
        # Without a mask, a gap in the positions would start a new packed sequence.
        model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **given)


def capture(model, positions, monkeypatch):
    """Runs the model, then each attention module again with a rotation by zero."""
    source = sys.modules[type(model).__module__]
    eager, seen, calls = source.eager_attention_forward, [], {}

    def record(module, q, k, v, *args, **kwargs):
        out, weights = eager(module, q, k, v, *args, **kwargs)
        seen.append((module, Layer(q, k, v, out.transpose(1, 2), getattr(module, "sinks", None))))
        return out, weights

    def unrotated(value):
        if isinstance(value, tuple):
            return torch.ones_like(value[0]), torch.zeros_like(value[1])
        return torch.ones_like(value) if torch.is_tensor(value) and value.is_complex() else value

    def remember(module, args, kwargs):
        calls[module] = args, kwargs

    monkeypatch.setattr(source, "eager_attention_forward", record)
    for module in model.modules():
        module.register_forward_pre_hook(remember, with_kwargs=True)
    forward(model, positions)
    layers = []
    for module, rotated in list(seen):
        args, kwargs = calls[module]
        # Llama 4 scales q by its temperature, which is the kernel's job too.
        monkeypatch.setattr(module, "attn_temperature_tuning", False, raising=False)
        module(*map(unrotated, args), **{key: unrotated(value) for key, value in kwargs.items()})
        layer = seen[-1][1]._replace(out=rotated.out)
        if getattr(model.config, "rope_interleave", False):
            # DeepSeek's rotation also moves the even columns before the odd ones.
            start, pairs = model.config.qk_nope_head_dim, model.config.qk_rope_head_dim // 2
            order = [*range(start), *(start + np.arange(2 * pairs).reshape(2, -1).T.ravel())]
            layer = layer._replace(q=layer.q[..., order], k=layer.k[..., order])
        layers.append(layer)
    return layers


# Older models have no attention function to wrap. For each: the linear layers before attention,
# how their joined output splits, and the linear layer after it.
PROJECTIONS = {
    "gptj": (("q_proj", "k_proj", "v_proj"), "blthd", "out_proj"),
    "bloom": (("query_key_value",), "blhtd", "dense"),
    "mpt": (("Wqkv",), "blthd", "out_proj"),
}


def capture_projections(model, positions, monkeypatch):
    before, axes, after = PROJECTIONS[model.config.model_type]
    seen = {}
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x, y)}))
    forward(model, positions)
    sizes = dict(b=1, l=LENGTH, t=3, h=model.config.num_attention_heads, d=-1)
    joined = torch.cat([seen[name][1] for name in before], -1).view([sizes[a] for a in axes])
    out = seen[after][0][0].view([sizes[a] for a in "blhd"]).transpose(1, 2)
    return [Layer(*torch.einsum(f"{axes}->tbhld", joined), out)]


def test_every_model_type_has_a_case():
    assert {case.partition("-")[0] for case in CASES} == set(MODELS)


@pytest.mark.parametrize("case", CASES)
def test_attention_of_each_layer(case, target, monkeypatch):
    model_type = case.partition("-")[0]
    model = build(model_type, CASES[case])
    kinds = layer_kinds(
        dict(model_type=model_type, **CASES[case]), takes=("q_positions", "kv_positions")
    )
    assert kinds == layer_kinds(model.config, takes=("q_positions", "kv_positions"))
    kernels = [ag.compile(kind.spec, target=target) for kind in kinds]
    # transformers' angles are float32, so its own error grows with the position.
    runs = [(NEAR, 5e-5), (SPREAD, 3e-3)] if kinds[0].spec.rope else [(NEAR, 5e-5)]
    for positions, tolerance in runs:
        take = capture_projections if model_type in PROJECTIONS else capture
        with monkeypatch.context() as patch:
            layers = take(model, positions, patch)
        for kind, kernel in zip(kinds, kernels, strict=True):
            layer = layers[kind.layers[-1]]
            given = dict.fromkeys(kind.spec.takes, positions)
            if layer.sinks is not None:
                given["sinks"] = layer.sinks.numpy()
            out = kernel(*(x.numpy() for x in layer[:3]), **given)
            np.testing.assert_allclose(out, layer.out, atol=tolerance, rtol=0, err_msg=kind.name)


@pytest.mark.parametrize("model_type", MODELS)
def test_defaults_are_the_config_classes(model_type):
    config = their_config(model_type)
    assert layer_kinds(dict(model_type=model_type)) == layer_kinds(config)
    # Some defaults only show in a spec beside other keys.
    ours = MODELS[model_type].defaults
    for key in ours.keys() & {"max_position_embeddings", "original_max_position_embeddings"}:
        assert ours[key] == getattr(config, key)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"])
def test_qwens_default_window(model_type):
    keys = dict(use_sliding_window=True, num_hidden_layers=40)
    ours = layer_kinds(dict(model_type=model_type, **keys))
    assert ours == layer_kinds(their_config(model_type, **keys))
    assert (4095, 0) in [kind.spec.window for kind in ours]


@pytest.mark.parametrize("model_type", TOWERS)
def test_saved_multimodal_configs(model_type, tmp_path):
    config = their_config(model_type)
    config.save_pretrained(tmp_path)
    tower = getattr(config, TOWERS[model_type][0])
    assert layer_kinds(tmp_path) == layer_kinds(tower)
