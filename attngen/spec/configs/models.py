"""The table of model types. The defaults are those of transformers' config classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec.configs import traits
from attngen.spec.configs.rotary import Rotation
from attngen.spec.configs.settings import Settings
from attngen.spec.configs.traits import CHUNKED, FULL, SLIDING, Fields


@dataclass(frozen=True)
class Model:
    """What a model type makes of its config.

    Attributes:
        defaults: The keys that it reads, and their values when omitted.
        is_local: Which layers are of `local_type`, for a config without `layer_types`.
        view: The config as one layer sees it.
        fields: Spec fields that replace the usual ones.
        aliases: Its own names for keys, each with the usual name.
    """

    defaults: Mapping[str, Any]
    is_local: Callable[[Settings, int], bool] = traits.never
    view: Callable[[Settings, int], Settings] = traits.unchanged
    fields: Callable[[Settings, int], Fields] = traits.no_fields
    rotation: Rotation | None = field(default_factory=Rotation)
    local_type: str = SLIDING
    aliases: Mapping[str, str] = field(default_factory=dict)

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
_SIGLIP = Model(_sizes(12, 768, 12), fields=traits.encoder_fields, rotation=None)
_VIT = _SIGLIP.but(head_dim=None)

MODELS = {
    "llama": Model(_sizes(32, 4096, 32) | _grouped(None) | _rope(1e4, 2048)),
    "llama4_text": Model(
        _sizes(48, 5120, 40, attention_chunk_size=8192, layer_types=None)
        | _grouped(8, 128)
        | _rope(5e5, 131072, no_rope_layers=None, no_rope_layer_interval=4)
        | dict(attn_temperature_tuning=True, attn_scale=0.1, floor_scale=8192),
        traits.llama4_chunked,
        fields=traits.llama4_fields,
        rotation=Rotation("interleaved"),
        local_type=CHUNKED,
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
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
    "gemma": Model(_sizes(28, 3072, 16) | _grouped(16, 256) | _rope(1e4, 8192)),
    "gemma2": Model(
        _GEMMA | _rope(1e4, 8192, attn_logit_softcapping=50),
        traits.even_layers,
        fields=traits.gemma2_fields,
    ),
    "gemma3_text": Model(
        _GEMMA
        | _rope(1e6, 131072, rope_local_base_freq=1e4)
        | dict(sliding_window_pattern=6, use_bidirectional_attention=False),
        traits.all_but_last_of_group,
        fields=traits.gemma3_fields,
        rotation=Rotation(base_keys={FULL: "rope_theta", SLIDING: "rope_local_base_freq"}),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4.but(sliding_window=1024, max_position_embeddings=262144),
    "phi3": _PHI3,
    "phi4_multimodal": _PHI3.but(num_key_value_heads=8, max_position_embeddings=131072),
    "gpt_oss": Model(
        _sizes(36, 2880, 64)
        | _grouped(8, 64)
        | _rope(15e4, 131072, rope_parameters=_GPT_OSS_YARN)
        | _window(128),
        traits.even_layers,
        fields=traits.gpt_oss_fields,
    ),
    "deepseek_v3": Model(
        _sizes(61, 7168, 128, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
        | _grouped(None)
        | _rope(1e4, 4096, rope_interleave=True),
        view=traits.deepseek_view,
        fields=traits.deepseek_fields,
        rotation=Rotation(latent=True),
    ),
    "gpt_neox": Model(
        _sizes(44, 6144, 64) | _rope(1e4, 2048, partial_rotary_factor=0.25),
        aliases=dict(rotary_emb_base="rope_theta", rotary_pct="partial_rotary_factor"),
    ),
    "gptj": Model(
        _sizes(28, 4096, 16, rotary_dim=64),
        view=traits.gptj_view,
        rotation=Rotation("interleaved"),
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
        fields=traits.encoder_fields,
        rotation=Rotation(
            base_keys={FULL: "global_rope_theta", SLIDING: "local_rope_theta"},
            scaled=(FULL, SLIDING),
        ),
    ),
    "vit": _VIT,
    "dinov2": _VIT,
    "dinov2_with_registers": _VIT,
    "siglip_vision_model": _SIGLIP,
    "siglip_text_model": _SIGLIP,
    "siglip2_vision_model": _SIGLIP,
    "siglip2_text_model": _SIGLIP,
}

# For a model of several towers: the key of the one meant, and its type unless it names its own.
TOWERS = {
    "llama4": ("text_config", "llama4_text"),
    "mistral3": ("text_config", None),
    "gemma3": ("text_config", "gemma3_text"),
    "gemma4": ("text_config", "gemma4_text"),
    "gemma4_unified": ("text_config", "gemma4_unified_text"),
    "siglip": ("vision_config", "siglip_vision_model"),
    "siglip2": ("vision_config", "siglip2_vision_model"),
}


def identify(config: Settings) -> tuple[Model, Settings]:
    """The config's model, and its settings with that model's defaults and key names."""
    name = _model_type(config)
    if name in TOWERS:
        key, tower = TOWERS[name]
        config.required(key)
        config = config.section(key)
        name = tower or _model_type(config)
    if name not in MODELS:
        raise UnsupportedError(
            f"The model_type {checks.shown(name)} is not one that attngen knows."
            f"{checks.respelling(name, MODELS | TOWERS)} For another model, write its Spec "
            f"yourself. The known ones are: {', '.join(sorted(MODELS | TOWERS))}."
        )
    model = MODELS[name]
    config = replace(config, defaults=model.defaults).aliased(model.aliases)
    unsettled = [own for own, usual in model.aliases.items() if usual not in config.given]
    config.check_spelling([*model.defaults, *unsettled])
    return model, config


def _model_type(config: Settings) -> str:
    if not isinstance(name := config.required("model_type"), str):
        raise InputError(f"{config.name('model_type')} must be a name; found {checks.shown(name)}.")
    return name
