"""`from_config` on small configs. integration/test_transformers.py checks it against the models."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen.scaling import Dynamic, Linear, Llama3, LongRoPE, YaRN
from attngen.spec.configs import from_config, layer_kinds
from attngen.spec.configs.models import MODELS

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
POSITIONS = ("q_positions", "kv_positions")
LISTS = dict(short_factor=[1, 1, 2, 2], long_factor=[1, 2, 4, 8])


def config(model_type, **keys):
    sizes = dict(hidden_size=64, num_attention_heads=4, num_hidden_layers=4)
    return dict(model_type=model_type, num_key_value_heads=4) | sizes | keys


def half(**options):
    return ag.Rope(style="half", **options)


def layers_by_name(settings):
    return {kind.name: kind.layers for kind in layer_kinds(settings)}


def test_a_llama_layer_with_the_callers_options():
    options = dict(dtype="float16", layout="bshd", takes=POSITIONS)
    spec = from_config(config("llama", num_key_value_heads=2, rope_theta=5e5), layer=3, **options)
    assert spec == ag.Spec(
        head_dim=16, q_heads_per_kv=2, causal=True, rope=half(base=5e5), **options
    )


def test_every_kind_of_source_gives_one_spec(tmp_path):
    settings = config("mistral", sliding_window=8.0, hidden_size=6.4e1)
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    sources = [tmp_path, str(tmp_path / "config.json"), SimpleNamespace(to_dict=lambda: settings)]
    want = ag.Spec(head_dim=16, causal=True, window=(7, 0), rope=half())
    assert [from_config(source) for source in [settings, *sources]] == [want] * 4


LLAMA3 = dict(factor=8, low_freq_factor=1, high_freq_factor=2, original_max_position_embeddings=64)


@pytest.mark.parametrize(
    ("kind", "keys", "scaling"),
    [
        ("default", {}, None),
        ("linear", dict(factor=4), Linear(4)),
        ("dynamic", dict(factor=4, original_max_position_embeddings=64), Dynamic(512)),
        ("llama3", LLAMA3, Llama3(8, 64, 1, 2)),
        ("yarn", dict(factor=4), YaRN(4, 512)),
        ("yarn", dict(factor=None, original_max_position_embeddings=64), YaRN(8, 64)),
        ("yarn", dict(factor=4, attention_factor=2, mscale=3), YaRN(4, 512, magnitude=2)),
        ("yarn", dict(factor=4, beta_fast=8, truncate=False), YaRN(4, 512, 1, 8, False)),
    ],
)
def test_both_spellings(kind, keys, scaling):
    plain = config("llama", max_position_embeddings=512)
    old = plain | dict(rope_theta=300, rope_scaling=keys | dict(type=kind))
    new = plain | dict(rope_parameters=keys | dict(rope_type=kind, rope_theta=300.0))
    assert from_config(old) == from_config(new)
    assert from_config(old).rope == half(base=300, scaling=scaling)


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
@pytest.mark.parametrize("is_inner", [False, True])
def test_phis_longrope_under_each_name(name, is_inner):
    length = dict(original_max_position_embeddings=32)
    inner, outer = (length, {}) if is_inner else ({}, length)
    keys = dict(partial_rotary_factor=0.5, max_position_embeddings=256, **outer)
    rope = from_config(config("phi3", rope_scaling=dict(type=name, **LISTS, **inner), **keys)).rope
    assert rope == half(dim=8, scaling=LongRoPE(*LISTS.values(), 32, factor=8))


def test_gemma3_scales_only_its_full_layers():
    text = config("gemma3_text", sliding_window_pattern=2, sliding_window=8)
    old = dict(rope_theta=900, rope_local_base_freq=70, rope_scaling=dict(type="linear", factor=8))
    new = {FULL: dict(rope_type="linear", factor=8, rope_theta=900), SLIDING: dict(rope_theta=70)}
    kinds = layer_kinds(dict(model_type="gemma3", text_config=text | old))
    assert kinds == layer_kinds(text | dict(rope_parameters=new))
    assert [(kind.layers, kind.spec.window, kind.spec.rope) for kind in kinds] == [
        ((0, 2), (7, 0), half(base=70)),
        ((1, 3), None, half(base=900, scaling=Linear(8))),
    ]


def test_gemma4s_full_layers_have_their_own_sizes():
    old = dict(global_head_dim=32, num_global_key_value_heads=1, attention_k_eq_v=True)
    new = dict(per_layer_config={"03": dict(head_dim=32, num_key_value_heads=1)})
    sliding, full = kinds = layer_kinds(config("gemma4_text", head_dim=16, **old))
    assert kinds == layer_kinds(config("gemma4_text", head_dim=16, **new))
    assert (sliding.spec.head_dim, sliding.spec.q_heads_per_kv, sliding.spec.scale) == (16, 1, 1)
    assert (full.layers, full.spec.head_dim, full.spec.q_heads_per_kv) == ((3,), 32, 4)
    assert np.count_nonzero(full.spec.rope.inv_freq(32)) == 4


def test_deepseek_rotates_the_last_columns_and_folds_mscale_into_the_scale():
    yarn = dict(type="yarn", factor=40, mscale=1, mscale_all_dim=1)
    spec = from_config(config("deepseek_v3", head_dim=64, rope_scaling=yarn))
    scaling = YaRN(40, 4096, magnitude=1)
    assert spec.rope == ag.Rope(style="interleaved", dim=64, dim_offset=128, scaling=scaling)
    assert (spec.head_dim, spec.v_head_dim) == (192, 128)
    assert spec.scale == pytest.approx((1 + math.log(40) / 10) ** 2 / math.sqrt(192))


WINDOWED = dict(use_sliding_window=True, max_window_layers=3)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        (config("mistral"), {SLIDING: (0, 1, 2, 3)}),
        (config("mistral", sliding_window=None), {FULL: (0, 1, 2, 3)}),
        (config("mistral", layer_types=[FULL] + [SLIDING] * 3), {FULL: (0,), SLIDING: (1, 2, 3)}),
        (config("qwen2", sliding_window=8, max_window_layers=0), {FULL: (0, 1, 2, 3)}),
        (config("qwen3", **WINDOWED), {FULL: (0, 1, 2), SLIDING: (3,)}),
        (config("qwen2_moe", **WINDOWED), {SLIDING: (0, 2), FULL: (1, 3)}),
        (config("qwen3_moe", **WINDOWED), {SLIDING: (0, 1, 2, 3)}),
        (config("gpt_oss"), {SLIDING: (0, 2), FULL: (1, 3)}),
        (config("modernbert"), {FULL: (0, 3), SLIDING: (1, 2)}),
        (config("llama4_text", no_rope_layers=[]), {CHUNKED: (0, 1, 2), FULL: (3,)}),
        (config("llama4_text", attention_chunk_size=None), {FULL: (0, 1, 2), f"{FULL}_2": (3,)}),
        (config("qwen3_next", full_attention_interval=2), {FULL: (1, 3)}),
        (config("lfm2", layer_types=["conv", "attention", "conv", FULL]), {FULL: (1, 3)}),
        (
            config("bart", decoder_layers=2),
            dict(encoder_attention=(0, 1, 2, 3), decoder_attention=(4, 6), cross_attention=(5, 7)),
        ),
    ],
)
def test_kinds_of_layer(settings, want):
    assert layers_by_name(settings) == want
    for kind in layer_kinds(settings):
        assert {from_config(settings, layer=layer) for layer in kind.layers} == {kind.spec}


@pytest.mark.parametrize("model_type", MODELS)
def test_specs_survive_json(model_type):
    keys = dict(head_dim=128) if model_type == "glm4_moe" else {}
    specs = [kind.spec for kind in layer_kinds(dict(model_type=model_type, **keys))]
    assert [ag.Spec.from_json(spec.to_json()) for spec in specs] == specs


def test_a_layer_without_rope_takes_no_positions():
    kinds = layer_kinds(config("llama4_text"), takes=iter(("kv_lens", *POSITIONS)))
    assert [kind.spec.takes for kind in kinds] == [("kv_lens", *POSITIONS), ("kv_lens",)]


def test_mpt_follows_its_attn_config():
    keys = dict(alibi_bias_max=16, softmax_scale=0.5, attn_type="multiquery_attention")
    spec = from_config(dict(model_type="mpt", d_model=48, n_heads=6, attn_config=keys))
    slopes = ag.variants.alibi(6, max_bias=16)
    assert spec == ag.Spec(head_dim=8, q_heads_per_kv=6, scale=0.5, causal=True, score_mod=slopes)
    assert from_config(config("mpt", attn_config=dict(alibi=False))).score_mod is None


def test_siglip_means_its_vision_tower():
    text = config("siglip_text_model")
    both = dict(model_type="siglip", text_config=text, vision_config=dict(hidden_size=96))
    assert (from_config(both), from_config(text)) == (ag.Spec(head_dim=8), ag.Spec(head_dim=16))


def test_chunks_can_start_after_left_padding(target):
    def same_chunk(b, h, q_idx, kv_idx, *, padding):
        start = padding[b]
        return (kv_idx >= start) & ((q_idx - start) // 8 == (kv_idx - start) // 8)

    spec = from_config(config("llama4_text", head_dim=16, attention_chunk_size=8))
    padded = replace(spec, mask_mod=same_chunk, inputs={"padding": ag.Input("int32", 1)})
    arrays = np.random.default_rng(0).standard_normal((3, 1, 4, 30, 16), np.float32)
    out = ag.compile(padded, target=target)(*arrays, inputs={"padding": np.array([5])})
    want = ag.reference(*arrays[..., 5:, :], causal=True, rope=spec.rope, mask_mod=spec.mask_mod)
    np.testing.assert_allclose(out[:, :, 5:], want, atol=2e-5)


@pytest.mark.parametrize("key", ["text_config", "llm_config"])
def test_any_wrapper_means_its_language_model(key):
    wrapper = {"model_type": "new", "hidden_size": 8, key: config("qwen2")}
    assert from_config(wrapper) == from_config(config("qwen2"))


YARN = dict(type="yarn", factor=4)


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        (config("qwen3", rope_scaling=YARN), dict(rope_scaling=YARN | dict(attn_factor=2))),
        (config("qwen2"), dict(rope_parameters=dict(rope_type="default", mrope_section=[8]))),
        (config("qwen2"), dict(dual_chunk_attention_config=dict(chunk_size=8))),
        (config("llama"), dict(layer_types=[SLIDING] * 4, rope_scaling=dict(factor=2))),
        (config("gptj", rotary_dim=8), dict(rope_scaling=YARN)),
        (config("mpt"), dict(attn_config=dict(prefix_lm=True))),
    ],
)
def test_keys_that_transformers_ignores(settings, ignored):
    assert from_config(settings | ignored) == from_config(settings)


def test_is_causal_false_opens_the_window_to_both_sides():
    spec = from_config(config("mistral", sliding_window=8, is_causal=False))
    assert (spec.causal, spec.window) == (False, (8, 8))


def test_multi_axis_rope_is_part_of_the_spec():
    def spec_of(name, sections):
        return from_config(
            config(name, head_dim=16, rope_scaling=YARN | dict(mrope_section=sections))
        )

    spec = spec_of("qwen3_vl_text", [4, 3, 1])
    assert spec.rope.axes == (0, 1, 2, 0, 1, 0, 0, 1)
    assert (spec.takes, type(spec.rope.scaling)) == (("rope_tables",), ag.scaling.YaRN)
    with pytest.raises(ag.InputError, match="mrope_section must add up"):
        spec_of("qwen2_vl", [1, 1, 1])
    with pytest.raises(ag.InputError, match="mrope_section needs an entry"):
        spec_of("qwen3_vl_text", [8])


def test_tables_replace_a_dynamic_rope():
    settings = config("llama", rope_theta=1e6, rope_scaling=dict(type="dynamic", factor=2))
    with pytest.raises(ag.UnsupportedError, match="rope_tables"):
        from_config(settings, takes=POSITIONS)
    assert from_config(settings, takes=("rope_tables", *POSITIONS)).rope == half(base=1e6)


def test_ministral3s_temperature_cannot_follow_given_positions():
    with pytest.raises(ag.UnsupportedError, match="llama_4_scaling_beta"):
        from_config(config("ministral3"), takes=POSITIONS)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(model_type="opt"), "opt"),
        (dict(model_type="blip-2", text_config=dict(model_type="opt")), "opt"),
        (dict(model_type="paligemma", text_config=config("gemma")), "prefix_lm"),
        (config("llama", rope_scaling=dict(type="su", **LISTS)), "'su'"),
        (config("qwen2", rope_scaling=dict(type="mrope")), "mrope"),
        (config("qwen3", layer_types=["linear_attention"] * 4), "linear_attention"),
        (config("qwen3_next"), "linear_attention.*layer: 3"),
        (config("lfm2", full_attn_idxs=[]), "No layer"),
        (config("llama", partial_rotary_factor=0.5, rope_scaling=YARN), "partial_rotary_factor"),
        (config("llama", per_layer_config={0: dict(head_dim=4)}), "per_layer_config"),
        (config("bert", is_causal=True), "is_causal"),
        *[
            (config(name, is_causal=False), "is_causal")
            for name in ("llama4_text", "bloom", "mpt", "clip_text_model", "deepseek_v32")
        ],
        (config("falcon", alibi=True), "alibi"),
        (config("gemma", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (config("gemma2", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (config("gemma4_text", use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (config("gemma4_text", per_layer_config={0: dict(sliding_window=4)}), "sliding_window"),
        (config("gemma4_text", rope_scaling=YARN), "rope_scaling"),
        (config("gpt_neox", head_dim=8), "head_dim"),
        (config("mpt", attn_config=dict(rope=True, alibi=False)), "attn_config.rope"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(settings, named):
    with pytest.raises(ag.UnsupportedError, match=named):
        from_config(settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (7, "config must be"),
        ({}, "model_type"),
        (dict(model_type=["llama"]), "model_type"),
        (dict(model_type="gemma3"), "text_config"),
        (dict(model_type="gemma3", text_config=dict(head_dim="256")), "text_config.head_dim"),
        (dict(model_type="bloom", n_head=0), "n_head"),
        (config("bloom", n_embed=128), "n_embed"),
        (config("llama", hidden_size=64.5), "hidden_size"),
        (config("llama", num_key_value_heads=3), "num_key_value_heads"),
        (config("llama", rope_theta=None), "rope_theta"),
        (config("llama", rope_theta=math.nan), "rope_theta"),
        (config("llama", rope_scaling="linear"), "rope_scaling"),
        (config("llama", rope_scaling=dict(type=2)), "rope_scaling.type"),
        (dict(model_type="internvl_chat", llm_config={"hidden_size": 8}), "llm_config.model_type"),
        (config("llama", rope_scaling=dict(type="linear")), "rope_scaling.factor"),
        (
            config("llama", rope_scaling=dict(type="default"), rope_parameters=dict(rope_theta=9)),
            "rope_parameters.rope_theta",
        ),
        (config("phi3", rope_scaling=dict(type="su", **LISTS)), "short_factor"),
        (config("gpt_neox", rotary_pct=0.2), "3 columns"),
        (config("gemma2", sliding_window=None), "sliding_window"),
        (config("gemma2", layer_types=[FULL]), "layer_types"),
        (config("gemma3_text", rope_parameters=dict(rope_theta=9)), "rope_parameters"),
        (config("qwen2", use_sliding_window="false"), "use_sliding_window"),
    ],
)
def test_bad_values_name_their_key(settings, named):
    with pytest.raises(ag.InputError, match=named):
        from_config(settings)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (dict(layer=4), "layer must be from 0 to 3"),
        (dict(layer=-1), "layer"),
        (dict(takes="q_positions"), "takes"),
        (dict(takes=["rope_tables"]), "rope_tables"),
    ],
)
def test_bad_arguments(options, named):
    with pytest.raises(ag.InputError, match=named):
        from_config(config("gpt_oss"), **options)


def test_files_that_hold_no_config(tmp_path):
    with pytest.raises(ag.InputError, match="Cannot read"):
        from_config(tmp_path)
    for text, message in [("{", "not valid JSON"), ("[]", "JSON object")]:
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(ag.InputError, match=message):
            from_config(tmp_path)
