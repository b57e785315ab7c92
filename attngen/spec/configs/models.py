"""The table of model types. The defaults are those of transformers' config classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attngen.spec.configs import traits
from attngen.spec.configs.rotary import Rotation
from attngen.spec.configs.settings import Settings
from attngen.spec.configs.traits import CHUNKED, CONV, FULL, LINEAR, SLIDING, Fields


@dataclass(frozen=True)
class Model:
    """What a model type makes of its config.

    Attributes:
        defaults: The keys that it reads, and their values when omitted.
        is_local: Which layers are of `local_type`, for a config without `layer_types`.
        view: The config as one layer sees it.
        fields: Spec fields that replace the usual ones.
        aliases: Its own names for keys, each with the usual name.
        decoder_layers: In an encoder with a decoder, the key that counts the decoder's layers.
        scales_by_position: Its `score_mod` stands for a factor that follows RoPE's positions.
    """

    defaults: Mapping[str, Any]
    is_local: Callable[[Settings, int], bool] = traits.never
    view: Callable[[Settings, int], Settings] = traits.unchanged
    fields: Callable[[Settings, int], Fields] = field(default_factory=traits.fixed)
    rotation: Rotation | None = field(default_factory=Rotation)
    local_type: str = SLIDING
    aliases: Mapping[str, str] = field(default_factory=dict)
    decoder_layers: str | None = None
    scales_by_position: bool = False

    def but(self, **defaults: Any) -> "Model":
        return replace(self, defaults={**self.defaults, **defaults})


def _sizes(layers: int, hidden: int, heads: int, **more: Any) -> dict[str, Any]:
    return dict(num_hidden_layers=layers, hidden_size=hidden, num_attention_heads=heads) | more


def _rope(base: float | None, length: int, **more: Any) -> dict[str, Any]:
    spellings = dict(rope_scaling=None, rope_parameters=None)
    return spellings | dict(rope_theta=base, max_position_embeddings=length) | more


def _grouped(kv_heads: int | None, head_dim: int | None = None) -> dict[str, Any]:
    return dict(num_key_value_heads=kv_heads, head_dim=head_dim)


def _window(size: int | None, **more: Any) -> dict[str, Any]:
    return dict(sliding_window=size, layer_types=None) | more


def _llama(sizes: tuple[int, int, int], grouped: tuple[Any, ...], *rope: Any, **more: Any) -> Model:
    return Model(_sizes(*sizes) | _grouped(*grouped) | _rope(*rope, **more))


_MISTRAL = Model(
    _sizes(32, 4096, 32) | _grouped(8) | _rope(1e4, 131072) | _window(4096), traits.if_window
)
_QWEN = dict(sliding_window=4096, use_sliding_window=False, max_window_layers=28)
_QWEN2 = Model(
    _sizes(32, 4096, 32) | _grouped(32) | _rope(1e4, 32768) | _QWEN | dict(layer_types=None),
    traits.qwen_upper_layers,
    traits.qwen_view,
)
_GEMMA = _sizes(26, 2304, 8) | _grouped(4, 256) | _window(4096, query_pre_attn_scalar=256)
_GEMMA4 = Model(
    _sizes(30, 2304, 8, global_head_dim=512, per_layer_config=None)
    | _grouped(4, 256)
    | _window(512, max_position_embeddings=131072, use_bidirectional_attention=None)
    | dict(
        rope_parameters={
            SLIDING: dict(rope_theta=1e4),
            FULL: dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
        }
    ),
    view=traits.gemma4_view,
    fields=traits.gemma4_fields,
    rotation=Rotation(base_keys={FULL: "rope_theta", SLIDING: "rope_theta"}),
)
_PHI3 = Model(
    _sizes(32, 3072, 32, sliding_window=None)
    | _grouped(None)
    | _rope(1e4, 4096, partial_rotary_factor=1, original_max_position_embeddings=4096),
    traits.if_window,
    rotation=Rotation(renamed={"su": "longrope", "yarn": "longrope"}),
)
_GPT_OSS_YARN = dict(
    rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096
)
_GPT_NAMES = dict(n_layer="num_hidden_layers", n_head="num_attention_heads")
_SIGLIP = Model(_sizes(12, 768, 12), fields=traits.fixed(causal=False), rotation=None)
_VIT = _SIGLIP.but(head_dim=None)
_BERT = replace(_SIGLIP.but(is_decoder=False), fields=traits.bert_fields)
_LLAMA = _llama((32, 4096, 32), (None,), 1e4, 2048)
_INTERLEAVED = Rotation("interleaved")
_QWEN2_VL = replace(
    _QWEN2,
    defaults=_sizes(80, 8192, 64, num_key_value_heads=8, layer_types=None)
    | _rope(1e6, 32768, **_QWEN | dict(max_window_layers=80)),
    rotation=Rotation(sections=(16, 24, 24), renamed={"mrope": "default"}),
)
_QWEN3_VL = replace(
    _llama((32, 4096, 32), (32, 128), 5e5, 128000),
    rotation=Rotation(sections=(24, 20, 20), alternates=True),
)
_QWEN3_NEXT = Model(
    _sizes(48, 2048, 16, layer_types=None, full_attention_interval=4)
    | _grouped(2, 256)
    | _rope(1e4, 32768, partial_rotary_factor=0.25),
    traits.all_but_last_of("full_attention_interval"),
    local_type=LINEAR,
)
_QWEN3_5 = replace(_QWEN3_NEXT, rotation=Rotation(sections=(11, 11, 10), alternates=True))
_MINISTRAL3_YARN = dict(
    dict(rope_type="yarn", rope_theta=1e6, factor=16, original_max_position_embeddings=16384),
    **dict(mscale=1, mscale_all_dim=1, llama_4_scaling_beta=0.1),
)
_GLM = _llama((40, 4096, 32), (2, 128), 1e4, 131072, partial_rotary_factor=0.5)
_GRANITE = replace(_LLAMA.but(attention_multiplier=1), fields=traits.granite_fields)
_COHERE = replace(_llama((40, 8192, 64), (None,), 5e5, 8192), rotation=_INTERLEAVED)
_LFM2 = replace(
    _llama((32, 2560, 32), (8,), 1e6, 128000, layer_types=None, full_attn_idxs=None),
    is_local=traits.lfm2_convolutions,
    local_type=CONV,
)
_DEEPSEEK = Model(
    _sizes(61, 7168, 128, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    | dict(kv_lora_rank=512)
    | _grouped(None)
    | _rope(1e4, 4096),
    view=traits.interleaved_deepseek_view,
    fields=traits.deepseek_fields,
    rotation=Rotation(latent=True),
)
_T5 = Model(
    _sizes(6, 512, 8, head_dim=64, num_decoder_layers=None)
    | dict(relative_attention_num_buckets=32, relative_attention_max_distance=128),
    fields=traits.t5_fields,
    rotation=None,
    aliases=dict(num_layers="num_hidden_layers", num_heads="num_attention_heads")
    | dict(d_model="hidden_size", d_kv="head_dim"),
    decoder_layers="num_decoder_layers",
)
_BART = Model(
    _sizes(12, 1024, 16, decoder_layers=12, decoder_attention_heads=16),
    view=traits.bart_view,
    fields=traits.bart_fields,
    rotation=None,
    aliases=dict(encoder_layers="num_hidden_layers", d_model="hidden_size")
    | dict(encoder_attention_heads="num_attention_heads"),
    decoder_layers="decoder_layers",
)

MODELS = {
    "llama": _LLAMA,
    "llama4_text": Model(
        _sizes(48, 5120, 40, attention_chunk_size=8192, layer_types=None)
        | _grouped(8, 128)
        | _rope(5e5, 131072, no_rope_layers=None, no_rope_layer_interval=4)
        | dict(attn_temperature_tuning=True, attn_scale=0.1, floor_scale=8192),
        traits.llama4_chunked,
        fields=traits.llama4_fields,
        rotation=_INTERLEAVED,
        local_type=CHUNKED,
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Model(
        _sizes(34, 4096, 32, sliding_window=None)
        | _grouped(8, 128)
        | _rope(1e4, 262144, rope_parameters=_MINISTRAL3_YARN),
        traits.if_window,
        fields=traits.ministral3_fields,
        scales_by_position=True,
    ),
    "mixtral": Model(
        _sizes(32, 4096, 32, sliding_window=None) | _grouped(8) | _rope(1e6, 131072),
        traits.if_window,
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": replace(
        _QWEN2.but(**_sizes(24, 2048, 16), **_grouped(16)), is_local=traits.qwen_even_lower_layers
    ),
    "qwen3": _QWEN2.but(head_dim=128),
    "qwen3_moe": Model(
        _sizes(24, 2048, 32) | _grouped(4) | _rope(1e4, 32768) | _QWEN,
        traits.if_window,
        traits.qwen_view,
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": _QWEN3_VL.but(**_sizes(24, 2048, 16), **_grouped(16)),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_5.but(**_sizes(32, 4096, 16), num_key_value_heads=4),
    "qwen3_5_moe_text": _QWEN3_5.but(num_hidden_layers=40),
    "gemma": replace(_llama((28, 3072, 16), (16, 256), 1e4, 8192), fields=traits.gemma_fields),
    "gemma2": Model(
        _GEMMA | _rope(1e4, 8192, attn_logit_softcapping=50),
        traits.even_layers,
        fields=traits.gemma2_fields,
    ),
    "gemma3_text": Model(
        _GEMMA
        | _rope(1e6, 131072, rope_local_base_freq=1e4)
        | dict(sliding_window_pattern=6, use_bidirectional_attention=False),
        traits.all_but_last_of("sliding_window_pattern"),
        fields=traits.gemma3_fields,
        rotation=Rotation(base_keys={FULL: "rope_theta", SLIDING: "rope_local_base_freq"}),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4.but(sliding_window=1024, max_position_embeddings=262144),
    "phi": _llama((24, 2048, 32), (None,), 1e4, 2048, partial_rotary_factor=0.5),
    "phi3": _PHI3,
    "phi4_multimodal": _PHI3.but(num_key_value_heads=8, max_position_embeddings=131072),
    "gpt_oss": Model(
        _sizes(36, 2880, 64)
        | _grouped(8, 64)
        | _rope(15e4, 131072, rope_parameters=_GPT_OSS_YARN)
        | _window(128),
        traits.even_layers,
        fields=traits.fixed(sinks=True),
    ),
    "deepseek_v2": _DEEPSEEK.but(**_sizes(32, 4096, 32), max_position_embeddings=2048),
    "deepseek_v3": replace(_DEEPSEEK.but(rope_interleave=True), view=traits.deepseek_view),
    "deepseek_v32": replace(
        _DEEPSEEK.but(max_position_embeddings=163840, index_topk=2048),
        fields=traits.deepseek_v32_fields,
    ),
    "glm": replace(_GLM, rotation=_INTERLEAVED),
    "glm4": replace(_GLM, rotation=_INTERLEAVED),
    "glm4_moe": _GLM.but(**_sizes(46, 4096, 96), **_grouped(8)),
    "olmo2": _LLAMA,
    "olmo3": Model(
        _LLAMA.but(rope_theta=5e5, _sliding_theta=5e5, **_window(4096)).defaults,
        traits.all_but_last_of(4),
        rotation=Rotation(
            base_keys={FULL: "rope_theta", SLIDING: "_sliding_theta"}, fixed={"truncate": True}
        ),
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "cohere": _COHERE,
    "cohere2": replace(
        _COHERE.but(rope_theta=1e4, **_window(4096, sliding_window_pattern=4)),
        is_local=traits.all_but_last_of("sliding_window_pattern"),
        rotation=replace(_INTERLEAVED, skips=FULL),
    ),
    "smollm3": Model(
        _sizes(36, 2048, 16, no_rope_layers=None, no_rope_layer_interval=4)
        | _grouped(4)
        | _rope(2e6, 32768, **_window(None, use_sliding_window=False)),
        traits.smollm3_windowed,
        fields=traits.smollm3_fields,
    ),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2.but(hidden_size=2048),
    "starcoder2": replace(
        _llama((30, 3072, 24), (2,), 1e4, 4096, sliding_window=None), is_local=traits.if_window
    ),
    "minimax_m2": replace(
        _llama((62, 3072, 48), (8, 128), 5e6, 196608, partial_rotary_factor=1),
        view=traits.minimax_view,
    ),
    "falcon": Model(
        _sizes(32, 4544, 71, num_key_value_heads=None, num_kv_heads=None, multi_query=True)
        | _rope(1e4, 2048, new_decoder_architecture=False, alibi=False),
        view=traits.falcon_view,
        aliases=dict(n_embed="hidden_size"),
    ),
    "gpt2": Model(
        _sizes(12, 768, 12, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False),
        fields=traits.gpt2_fields,
        rotation=None,
        aliases=_GPT_NAMES | dict(n_embd="hidden_size"),
    ),
    "gpt_neox": Model(
        _sizes(44, 6144, 64) | _rope(1e4, 2048, partial_rotary_factor=0.25),
        aliases=dict(rotary_emb_base="rope_theta", rotary_pct="partial_rotary_factor"),
    ),
    "gptj": Model(
        _sizes(28, 4096, 16, rotary_dim=64),
        view=traits.gptj_view,
        rotation=_INTERLEAVED,
        aliases=_GPT_NAMES | dict(n_embd="hidden_size"),
    ),
    "bloom": Model(
        _sizes(2, 64, 8),
        fields=traits.bloom_fields,
        rotation=None,
        aliases=_GPT_NAMES | dict(n_embed="hidden_size"),
    ),
    "mpt": Model(
        _sizes(24, 2048, 16, num_key_value_heads=None),
        view=traits.mpt_view,
        fields=traits.mpt_fields,
        rotation=None,
        aliases=dict(
            n_layers="num_hidden_layers", d_model="hidden_size", n_heads="num_attention_heads"
        ),
    ),
    "modernbert": Model(
        _sizes(22, 768, 12, local_attention=128, global_attn_every_n_layers=3)
        | _window(None)
        | _rope(None, 8192, global_rope_theta=16e4, local_rope_theta=1e4),
        traits.all_but_first_of_group,
        traits.modernbert_view,
        fields=traits.fixed(causal=False),
        rotation=Rotation(
            base_keys={FULL: "global_rope_theta", SLIDING: "local_rope_theta"},
            scaled=(FULL, SLIDING),
        ),
    ),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "ernie"), _BERT),
    "electra": _BERT.but(hidden_size=256, num_attention_heads=4),
    "albert": _SIGLIP.but(hidden_size=4096, num_attention_heads=64),
    "distilbert": replace(
        _SIGLIP.but(num_hidden_layers=6),
        aliases=dict(n_layers="num_hidden_layers", n_heads="num_attention_heads")
        | dict(dim="hidden_size"),
    ),
    "t5": _T5,
    "mt5": _T5.but(num_hidden_layers=8, num_attention_heads=6),
    "bart": _BART,
    "mbart": _BART,
    "whisper": _BART.but(**_sizes(4, 384, 6), decoder_layers=4, decoder_attention_heads=6),
    "clip_vision_model": _SIGLIP,
    "clip_text_model": Model(_sizes(12, 512, 8), fields=traits.clip_text_fields, rotation=None),
    "vit": _VIT,
    "dinov2": _VIT,
    "dinov2_with_registers": _VIT,
    "siglip_vision_model": _SIGLIP,
    "siglip_text_model": _SIGLIP,
    "siglip2_vision_model": _SIGLIP,
    "siglip2_text_model": _SIGLIP,
}
