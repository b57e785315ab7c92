"""The rules by which single families depart from Llama. `models` assigns them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attngen.base import checks
from attngen.base.errors import InputError
from attngen.expr import evaluate
from attngen.spec import Input, variants
from attngen.spec.configs.settings import Settings

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
ENCODER, DECODER, CROSS = "encoder_attention", "decoder_attention", "cross_attention"
# Layers that have no softmax attention.
LINEAR, CONV = "linear_attention", "conv"

DISPUTED = "on which the attention backends of transformers disagree"
_ONE_SIDED = "but this model's ALiBi is made for earlier keys only"

Fields = dict[str, Any]


# Whether a layer is local, for a config without layer_types.


def never(config: Settings, layer: int) -> bool:
    return False


def if_window(config: Settings, layer: int) -> bool:
    return config.has("sliding_window")


def even_layers(config: Settings, layer: int) -> bool:
    return layer % 2 == 0


def qwen_upper_layers(config: Settings, layer: int) -> bool:
    return if_window(config, layer) and layer >= config.count("max_window_layers", 0)


def qwen_even_lower_layers(config: Settings, layer: int) -> bool:
    is_even = even_layers(config, layer)
    return if_window(config, layer) and is_even and layer < config.count("max_window_layers", 0)


def all_but_last_of(size: int | str) -> Callable[[Settings, int], bool]:
    """In each group of `size` layers. A name stands for that key of the config."""
    return lambda config, layer: (
        (layer + 1) % (config.count(size) if isinstance(size, str) else size) != 0
    )


def all_but_first_of_group(config: Settings, layer: int) -> bool:
    return layer % config.count("global_attn_every_n_layers") != 0


def llama4_chunked(config: Settings, layer: int) -> bool:
    return config.has("attention_chunk_size") and _rotates(config, layer)


def smollm3_windowed(config: Settings, layer: int) -> bool:
    is_used = config.flag("use_sliding_window") and if_window(config, layer)
    return is_used and not _rotates(config, layer)


def lfm2_convolutions(config: Settings, layer: int) -> bool:
    return config.has("full_attn_idxs") and layer not in config.listed("full_attn_idxs")


def stack_of(config: Settings, layer: int) -> str:
    """In the order in which they run: the encoder's, then two for each layer of the decoder."""
    later = layer - config.count("num_hidden_layers")
    return ENCODER if later < 0 else (DECODER, CROSS)[later % 2]


# The config as one layer sees it.


def unchanged(config: Settings, layer: int) -> Settings:
    return config


def qwen_view(config: Settings, layer: int) -> Settings:
    is_used = config.flag("use_sliding_window")
    return config if is_used else config.overridden({"sliding_window": None})


def gemma4_view(config: Settings, layer: int) -> Settings:
    """The last layer is always full, and full layers have their own head size and KV heads."""
    if config.get("rope_scaling"):
        config.refuse("rope_scaling", "but this model_type needs rope_parameters by layer type")
    layers = config.count("num_hidden_layers")
    if config.has("layer_types"):
        types = list(config.by_layer("layer_types"))
    else:
        types = [SLIDING if (index + 1) % 6 else FULL for index in range(layers)]
    types[-1] = FULL
    sizes = {}
    if "per_layer_config" in config.given:
        sizes = _own_sizes(config.section("per_layer_config"), layer)
    elif types[layer] == FULL:
        sizes["head_dim"] = config.count("global_head_dim")
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.overridden({"layer_types": types, **sizes})


def deepseek_view(config: Settings, layer: int) -> Settings:
    """The latent is expanded to one key for each head. A saved head_dim is the rotated part."""
    head_dim = config.count("qk_nope_head_dim", 0) + config.count("qk_rope_head_dim")
    return config.overridden({"head_dim": head_dim, "num_key_value_heads": None})


def interleaved_deepseek_view(config: Settings, layer: int) -> Settings:
    return deepseek_view(config, layer).overridden({"rope_interleave": True})


def gptj_view(config: Settings, layer: int) -> Settings:
    """The schedule is fixed in the model's code."""
    return config.overridden(dict(rope_theta=10000, rope_scaling=None, rope_parameters=None))


def falcon_view(config: Settings, layer: int) -> Settings:
    if config.flag("alibi"):
        config.refuse("alibi", "whose bias Falcon rounds to bfloat16 at each key")
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        return config.overridden({"num_key_value_heads": 1})
    kv_heads = config.count("num_kv_heads") if config.has("num_kv_heads") else None
    return config.overridden({"num_key_value_heads": kv_heads})


def minimax_view(config: Settings, layer: int) -> Settings:
    if "partial_rotary_factor" in config.given or not config.has("rotary_dim"):
        return config
    share = config.count("rotary_dim") / config.count("head_dim")
    return config.overridden({"partial_rotary_factor": share})


def bart_view(config: Settings, layer: int) -> Settings:
    if stack_of(config, layer) == ENCODER:
        return config
    return config.overridden({"num_attention_heads": config.count("decoder_attention_heads")})


def modernbert_view(config: Settings, layer: int) -> Settings:
    """local_attention is the whole window, and sliding_window one side of it."""
    if config.has("sliding_window"):
        return config.overridden({"sliding_window": 2 * config.count("sliding_window")})
    return config.overridden({"sliding_window": config.count("local_attention")})


def mpt_view(config: Settings, layer: int) -> Settings:
    attention = config.section("attn_config", attn_type="multihead_attention", kv_n_heads=1)
    kv_heads = {
        "multihead_attention": None,
        "multiquery_attention": 1,
        "grouped_query_attention": attention.get("kv_n_heads"),
    }
    kind = checks.one_of(attention.name("attn_type"), attention.get("attn_type"), kv_heads)
    return config.overridden({"num_key_value_heads": kv_heads[kind]})


# Spec fields that replace the usual ones.


def fixed(**fields: Any) -> Callable[[Settings, int], Fields]:
    return lambda config, layer: fields


def gemma_fields(config: Settings, layer: int) -> Fields:
    if config.get("use_bidirectional_attention"):
        config.refuse("use_bidirectional_attention", DISPUTED)
    return {}


def gemma2_fields(config: Settings, layer: int) -> Fields:
    gemma_fields(config, layer)
    return _gemma_scale(config) | {"softcap": config.positive_or_none("attn_logit_softcapping")}


def gemma3_fields(config: Settings, layer: int) -> Fields:
    return _gemma_scale(config) | {"causal": not config.flag("use_bidirectional_attention")}


def gemma4_fields(config: Settings, layer: int) -> Fields:
    # "vision" concerns image tokens only. With "all", transformers' own backends differ by one key.
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        config.refuse("use_bidirectional_attention")
    return {"scale": 1.0}


def llama4_fields(config: Settings, layer: int) -> Fields:
    if _rotates(config, layer):
        return {}
    if not config.flag("attn_temperature_tuning"):
        return {"rope": None}
    growth, period = config.number("attn_scale"), config.count("floor_scale")
    return {"rope": None, "score_mod": _temperature(growth, period, first=1)}


def ministral3_fields(config: Settings, layer: int) -> Fields:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if not config.get("rope_scaling") and not config.has("rope_parameters"):
        rope = rope.overridden(config.defaults["rope_parameters"])
    if not (growth := rope.number("llama_4_scaling_beta")):
        return {}
    period = rope.count("original_max_position_embeddings")
    return {"score_mod": _temperature(growth, period, first=0)}


def smollm3_fields(config: Settings, layer: int) -> Fields:
    return {} if _rotates(config, layer) else {"rope": None}


def granite_fields(config: Settings, layer: int) -> Fields:
    return {"scale": config.number("attention_multiplier")}


def gpt2_fields(config: Settings, layer: int) -> Fields:
    is_scaled = config.flag("scale_attn_weights")
    if not config.flag("scale_attn_by_inverse_layer_idx"):
        return {"scale": None if is_scaled else 1.0}
    head_dim = config.count("hidden_size") // config.count("num_attention_heads")
    return {"scale": (head_dim**-0.5 if is_scaled else 1) / (layer + 1)}


def deepseek_fields(config: Settings, layer: int) -> Fields:
    return {"v_head_dim": config.count("v_head_dim")}


def deepseek_v32_fields(config: Settings, layer: int) -> Fields:
    """The indexer picks every key of up to index_topk. The claim refuses a call with more."""
    _require_causal(config, "but this model's indexer picks among earlier keys only")
    most = config.count("index_topk")

    def all_picked(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return evaluate.among(kv_idx, most) >= 0

    return deepseek_fields(config, layer) | {"mask_mod": all_picked}


def bert_fields(config: Settings, layer: int) -> Fields:
    return {"causal": config.flag("is_decoder")}


def clip_text_fields(config: Settings, layer: int) -> Fields:
    _require_causal(config, DISPUTED)
    return {}


def bart_fields(config: Settings, layer: int) -> Fields:
    return {"causal": stack_of(config, layer) == DECODER}


def t5_fields(config: Settings, layer: int) -> Fields:
    fields, stack = bart_fields(config, layer) | {"scale": 1.0}, stack_of(config, layer)
    if stack == CROSS:
        return fields
    bias = variants.t5_bias(
        bidirectional=stack == ENCODER,
        buckets=config.count("relative_attention_num_buckets"),
        max_distance=config.count("relative_attention_max_distance"),
    )
    return fields | {"score_mod": bias, "inputs": {"relative_bias": Input("float32", 2)}}


def bloom_fields(config: Settings, layer: int) -> Fields:
    _require_causal(config, _ONE_SIDED)
    return {"score_mod": variants.alibi(config.count("num_attention_heads"))}


def mpt_fields(config: Settings, layer: int) -> Fields:
    attention = config.section("attn_config", alibi=True, alibi_bias_max=8)
    _require_causal(config, _ONE_SIDED)
    if attention.get("rope") and not attention.flag("alibi"):
        attention.refuse("rope")
    fields: Fields = {"scale": attention.positive_or_none("softmax_scale")}
    if attention.flag("alibi"):
        heads, max_bias = config.count("num_attention_heads"), attention.positive("alibi_bias_max")
        fields["score_mod"] = variants.alibi(heads, max_bias=max_bias)
    return fields


def _require_causal(config: Settings, reason: str) -> None:
    if config.has("is_causal") and not config.flag("is_causal"):
        config.refuse("is_causal", reason)


def _temperature(growth: float, period: int, *, first: int) -> variants.Mod:
    def temperature(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        periods = np.maximum(q_idx + first, 0) // period
        return score * (1 + growth * np.log((1 + periods).astype(float)))

    return temperature


def _gemma_scale(config: Settings) -> Fields:
    return {"scale": config.positive("query_pre_attn_scalar") ** -0.5}


def _rotates(config: Settings, layer: int) -> bool:
    if config.get("no_rope_layers") in (None, [], ()):
        return (layer + 1) % config.count("no_rope_layer_interval") != 0
    # Despite the name, 1 marks a layer that has RoPE.
    if (entry := config.by_layer("no_rope_layers")[layer]) not in (0, 1):
        name = config.name("no_rope_layers")
        raise InputError(f"{name} must hold 0 and 1; found {checks.shown(entry)}.")
    return bool(entry)


def _own_sizes(per_layer: Settings, layer: int) -> dict[str, int]:
    sizes = {}
    for index in per_layer.given:
        if not str(index).isdecimal():
            raise InputError(f"{per_layer.name(checks.shown(index))} is not a layer's number.")
        if str(index).lstrip("0") == str(layer).lstrip("0"):
            own = per_layer.section(index)
            for key in own.given:
                if key not in ("head_dim", "num_key_value_heads"):
                    own.refuse(key)
                sizes[key] = own.count(key)
    return sizes
