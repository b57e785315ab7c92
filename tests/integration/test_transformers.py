"""`from_config` and RoPE against transformers' own code, on tiny random models."""

import copy
import importlib
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import attngen as ag
from attngen.spec.configs import from_config, layer_kinds
from attngen.spec.configs.models import MODELS
from attngen.spec.configs.towers import TOWERS, USUAL_TEXT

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
DYNAMIC = dict(type="dynamic", factor=2.0)
SECTIONS = dict(rope_type="default", mrope_section=[4, 2, 2])
QWEN2_VL = GROUPED | dict(rope_scaling=dict(type="mrope", mrope_section=[4, 2, 2]))
QWEN3_VL = SMALL_HEADS | dict(rope_scaling=SECTIONS | dict(mrope_section=[6, 5, 5]))
HYBRID = SMALL_HEADS | dict(full_attention_interval=2, linear_num_key_heads=1)
HYBRID |= dict(linear_num_value_heads=1, linear_key_head_dim=8, linear_value_head_dim=8)
QWEN3_5 = HYBRID | dict(partial_rotary_factor=0.5, rope_scaling=SECTIONS)
EXPERTS = dict(num_experts=2, num_experts_per_tok=1)
LATENT = DEEPSEEK | dict(v_head_dim=20, rope_scaling=YARN | MSCALES, first_k_dense_replace=2)
LATENT |= dict(kv_lora_rank=16, q_lora_rank=16, rope_interleave=False)
TEMPERED = YARN | dict(llama_4_scaling_beta=0.3, original_max_position_embeddings=8)
T5 = dict(d_model=96, d_kv=8, d_ff=16, num_heads=6, num_layers=2, num_decoder_layers=1)
T5 |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=20)
BART = dict(d_model=96, encoder_layers=1, encoder_attention_heads=6, encoder_ffn_dim=16)
BART |= dict(decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=16)
GPT2 = dict(n_embd=96, n_head=6, n_layer=2)
# These go to the oracle, which needs no kernel compiled.
MORE_CASES = {
    "ministral3": WINDOWED | dict(rope_parameters=TEMPERED),
    "ministral3-old": SMALL_HEADS | dict(rope_scaling=TEMPERED),
    "qwen2-dynamic": GROUPED | dict(rope_scaling=DYNAMIC, max_position_embeddings=LENGTH),
    "qwen2_vl_text": QWEN2_VL
    | dict(use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen2_5_vl_text": GROUPED | dict(rope_scaling=YARN | dict(mrope_section=[1, 3, 2, 2])),
    "qwen3_vl_text": QWEN3_VL,
    "qwen3_vl_moe_text": QWEN3_VL | EXPERTS,
    "qwen3_next": HYBRID | EXPERTS | dict(rope_scaling=YARN),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | dict(layer_types=[FULL, "linear_attention"]),
    "phi": GROUPED,
    "deepseek_v2": LATENT,
    "deepseek_v32": LATENT | dict(index_topk=LENGTH, index_head_dim=32, index_n_heads=2),
    "glm": SMALL_HEADS,
    "glm4": SMALL_HEADS | dict(rope_scaling=YARN),
    "glm4_moe": SMALL_HEADS | dict(first_k_dense_replace=2, use_qk_norm=True),
    "olmo2": GROUPED,
    "olmo3": WINDOWED
    | dict(
        num_hidden_layers=4,
        rope_theta=900.0,
        rope_scaling=dict(YARN, rope_type="yarn", truncate=False),
    ),
    "granite": GROUPED | dict(attention_multiplier=0.4),
    "granitemoe": GROUPED,
    "cohere": GROUPED,
    "cohere2": WINDOWED | dict(sliding_window_pattern=2),
    "smollm3": WINDOWED | dict(no_rope_layer_interval=2, use_sliding_window=True),
    "smollm3-listed": WINDOWED | dict(no_rope_layers=[0, 1]),
    "lfm2": GROUPED | dict(full_attn_idxs=[1]),
    "lfm2_moe": GROUPED | dict(layer_types=[FULL, "conv"]),
    "starcoder2": WINDOWED,
    "minimax_m2": SMALL_HEADS | dict(rotary_dim=8, num_local_experts=2, num_experts_per_tok=1),
    "falcon": SIZES | dict(num_kv_heads=2),
    "falcon-grouped": SIZES | dict(num_kv_heads=2, new_decoder_architecture=True),
    "falcon-ungrouped": SIZES | dict(multi_query=False),
    "gpt2": GPT2,
    "gpt2-by-layer": GPT2 | dict(scale_attn_by_inverse_layer_idx=True),
    "gpt2-unscaled": GPT2 | dict(scale_attn_weights=False),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "ernie", "electra"], SIZES),
    "bert-decoder": SIZES | dict(is_decoder=True),
    "albert": SIZES,
    "distilbert": dict(dim=96, n_heads=6, n_layers=2, hidden_dim=16),
    "t5": T5,
    "mt5": T5,
    "bart": BART,
    "mbart": BART,
    "whisper": BART | dict(num_mel_bins=8, max_source_positions=LENGTH),
    "clip_vision_model": IMAGES,
    "clip_text_model": SIZES,
}
# Keys that change attention in some model. Each is added to the cases that do not read it.
STRAYS = dict(
    sliding_window=5,
    attention_chunk_size=6,
    num_key_value_heads=3,
    partial_rotary_factor=0.5,
    rotary_dim=4,
    rope_theta=77.0,
    rope_interleave=False,
    no_rope_layers=[0] * 4,
    attn_logit_softcapping=1.0,
    query_pre_attn_scalar=3,
    attention_multiplier=2.0,
    scale_attn_weights=False,
    position_embedding_type="relative_key",
    use_bidirectional_attention=True,
    alibi=True,
)
ALSO_READ = {
    "minimax_m2": ["rotary_dim"],
    **dict.fromkeys(["gemma", "gemma2"], ("use_bidirectional_attention",)),
    **dict.fromkeys(
        ["gemma4_text", "gemma4_unified_text"], ("partial_rotary_factor", "attention_chunk_size")
    ),
    # Its other name for the number of heads.
    "whisper": ["num_key_value_heads"],
}
ALWAYS_CAUSAL = {"llama4_text", "bloom", "mpt", "clip_text_model", "deepseek_v32"}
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


def type_of(case):
    return case if case in MODELS else case.partition("-")[0]


def build(model_type, keys):
    torch.manual_seed(0)
    config = their_config(model_type, **UNRELATED | keys)
    config._attn_implementation = "eager"
    name = type(config).__name__.replace("Config", "Model")
    home = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    model = getattr(home, name)(config).eval().requires_grad_(False)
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
    elif model.config.is_encoder_decoder:
        is_audio = model.main_input_name == "input_features"
        source = torch.randn(1, 8, 2 * LENGTH) if is_audio else torch.randint(1, 64, (1, LENGTH))
        model(source, decoder_input_ids=torch.randint(1, 64, (1, 23)), use_cache=False)
    else:
        tokens = torch.randint(1, 64, (1, LENGTH))
        ids = torch.tensor(positions).unsqueeze(-2)
        given = {} if positions is NEAR else dict(position_ids=ids)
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
    if not hasattr(type(model.config), "rope_parameters"):
        return [layer for _, layer in seen]
    if hasattr(source, "get_llama_4_attn_scale"):
        monkeypatch.setattr(source, "get_llama_4_attn_scale", lambda *_: torch.ones(()))
    layers = []
    for module, rotated in list(seen):
        args, kwargs = calls[module]
        # Llama 4 scales q by its temperature, which is the kernel's job too.
        monkeypatch.setattr(module, "attn_temperature_tuning", False, raising=False)
        module(*map(unrotated, args), **{key: unrotated(value) for key, value in kwargs.items()})
        layer = seen[-1][1]._replace(out=rotated.out)
        kind = model.config.model_type
        if kind == "deepseek_v32" or (kind == "deepseek_v3" and model.config.rope_interleave):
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
    assert {type_of(case) for case in CASES | MORE_CASES} == set(MODELS)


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


def oracle(spec, layer, **given):
    names = ("scale", "causal", "window", "softcap", "mask_mod", "score_mod", "rope", "block_size")
    given |= {name: getattr(spec, name) for name in names}
    if layer.sinks is not None:
        given["sinks"] = layer.sinks.numpy()
    q, k, v = (x.numpy() for x in layer[:3])
    assert (q.shape[3], v.shape[3]) == (spec.head_dim, spec.v_head_dim)
    # DeepSeek's keys, too, have been expanded by now.
    assert q.shape[1] == k.shape[1] * spec.q_heads_per_kv
    return ag.reference(q, k, v, **given)


def assert_agrees(model_type, keys, monkeypatch):
    kinds = layer_kinds(dict(model_type=model_type, **keys))
    model = build(model_type, keys)
    assert kinds == layer_kinds(model.config)
    specs = sorted((index, kind.name, kind.spec) for kind in kinds for index in kind.layers)
    if model_type in PROJECTIONS:
        layers = capture_projections(model, NEAR, monkeypatch)
    else:
        layers = capture(model, NEAR, monkeypatch)
    for (_, name, spec), layer in zip(specs, layers, strict=True):
        given = {}
        if "rope_tables" in spec.takes:
            given["rope_tables"] = spec.rope.tables(LENGTH, spec.head_dim)
        if spec.inputs:
            stack = getattr(model, name.removesuffix("_attention"))
            table = stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight
            given["inputs"] = {"relative_bias": table.numpy()}
        # Whisper has scaled q already.
        q = layer.q * spec.head_dim**0.5 if model_type == "whisper" else layer.q
        out = oracle(spec, layer._replace(q=q), **given)
        np.testing.assert_allclose(out, layer.out, atol=5e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize("case", MORE_CASES)
def test_attention_of_each_layer_by_the_oracle(case, monkeypatch):
    assert_agrees(type_of(case), MORE_CASES[case], monkeypatch)


@pytest.mark.parametrize("model_type", MODELS)
def test_keys_that_a_model_ignores(model_type, monkeypatch):
    read = {*MODELS[model_type].defaults, *ALSO_READ.get(model_type, ())}
    strays = {key: value for key, value in STRAYS.items() if key not in read}
    keys = (CASES | MORE_CASES)[model_type]
    if keys.get("rope_scaling") or keys.get("rope_parameters") or model_type == "gpt_oss":
        strays.pop("partial_rotary_factor", None)
    assert_agrees(model_type, strays | keys, monkeypatch)


@pytest.mark.parametrize("model_type", sorted(MODELS.keys() - ALWAYS_CAUSAL))
def test_is_causal_false(model_type, monkeypatch):
    assert_agrees(model_type, (CASES | MORE_CASES)[model_type] | dict(is_causal=False), monkeypatch)


@pytest.mark.parametrize("model_type", [name for name in MODELS if "_vl_" in name or "3_5" in name])
def test_positions_on_three_axes(model_type, monkeypatch):
    model = build(model_type, MORE_CASES[model_type])
    positions = np.random.default_rng(0).integers(0, 50, (3, LENGTH))
    layers = capture(model, positions, monkeypatch)
    spec = layer_kinds(model.config)[0].spec
    tables = spec.rope.tables_at(torch.tensor(positions)[:, None], spec.head_dim)
    assert spec.takes == ("rope_tables",)
    np.testing.assert_allclose(
        oracle(spec, layers[0], rope_tables=tables), layers[0].out, atol=5e-5
    )


def test_deepseek_v32_with_more_keys_than_it_picks(monkeypatch):
    model = build("deepseek_v32", MORE_CASES["deepseek_v32"] | dict(index_topk=9))
    picked = []
    model.layers[0].self_attn.indexer.register_forward_hook(lambda *x: picked.append(x[2]))
    layer, spec = capture(model, NEAR, monkeypatch)[0], from_config(model.config)
    with pytest.raises(ag.InputError, match=r"at most 9 keys.*index_topk"):
        oracle(spec, layer)
    spec = replace(spec, mask_mod=None, block_size=(1, 1))
    out = oracle(spec, layer, key_blocks=picked[0][:, None].numpy())
    np.testing.assert_allclose(out, layer.out, atol=5e-5)


def test_dynamic_rope_is_refused_just_where_it_changes():
    inner = DYNAMIC | dict(original_max_position_embeddings=9, max_position_embeddings=9)
    keys = dict(head_dim=64, max_position_embeddings=50, rope_scaling=inner)
    rotary = LlamaRotaryEmbedding(their_config("llama", **keys))
    rope = from_config(dict(model_type="llama", **keys)).rope
    rotary(torch.zeros(1), torch.arange(50)[None])
    np.testing.assert_allclose(rope.inv_freq(64, length=50), rotary.inv_freq, rtol=2e-6)
    rotary(torch.zeros(1), torch.arange(51)[None])
    assert not np.allclose(rope.inv_freq(64), rotary.inv_freq, rtol=1e-3, atol=0)
    with pytest.raises(ag.UnsupportedError, match="beyond 50"):
        rope.inv_freq(64, length=51)


@pytest.mark.parametrize("model_type", MODELS)
def test_defaults_are_the_config_classes(model_type):
    # The class's own head is 42 wide, which leaves an odd width to rotate.
    keys = dict(head_dim=128) if model_type == "glm4_moe" else {}
    config = their_config(model_type, **keys)
    assert layer_kinds(dict(model_type=model_type, **keys)) == layer_kinds(config)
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


@pytest.mark.parametrize("model_type", USUAL_TEXT)
def test_a_language_model_that_names_no_type(model_type):
    text = dict(num_hidden_layers=2)
    theirs = their_config(model_type, text_config=text).text_config
    assert theirs.model_type == USUAL_TEXT[model_type]
    assert layer_kinds(dict(model_type=model_type, text_config=text)) == layer_kinds(theirs)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen2_vl", QWEN2_VL | dict(rope_theta=900.0)),
        ("qwen2_5_vl", QWEN2_VL),
        ("kimi_k25", dict(text_config=dict(model_type="kimi_k2", qk_nope_head_dim=32))),
        ("llava", dict(text_config=dict(model_type="mistral"))),
        ("aya_vision", dict(text_config=dict(model_type="cohere2"))),
        ("clip", dict(vision_config={}, vision_config_dict=dict(num_attention_heads=6))),
    ],
)
def test_wrappers_as_they_were_published(model_type, keys):
    theirs = their_config(model_type, **keys)
    tower = theirs.vision_config if model_type == "clip" else theirs.text_config
    assert layer_kinds(dict(model_type=model_type, **keys)) == layer_kinds(tower)


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen2_vl"])
def test_a_wrappers_own_is_causal_is_ignored(model_type):
    text = (QWEN2_VL if model_type == "qwen2_vl" else SMALL_HEADS) | dict(vocab_size=64)
    text |= dict(intermediate_size=16)
    vision = TINY_TOWER | dict(num_hidden_layers=1, embed_dim=16, num_heads=2)
    keys = text if model_type == "qwen2_vl" else dict(text_config=text)
    keys = keys | dict(vision_config=vision, is_causal=False)
    make = transformers.AutoModelForImageTextToText.from_config
    model = make(their_config(model_type, **keys), attn_implementation="eager")
    first, second = (model(torch.tensor([[1, x]]), use_cache=False)[0][0, 0] for x in (2, 3))
    assert torch.equal(first, second)
    assert from_config(dict(model_type=model_type, **keys)).causal
