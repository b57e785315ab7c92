"""The spec of each layer of a model."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec import MAX_HEAD_DIM, ROPE_TAKES, Spec, default_scale, variants
from attngen.spec.configs.models import Model
from attngen.spec.configs.rotary import rope_fields
from attngen.spec.configs.settings import Settings, load
from attngen.spec.configs.towers import identify
from attngen.spec.configs.traits import (
    CHUNKED,
    CONV,
    DISPUTED,
    FULL,
    LINEAR,
    SLIDING,
    Fields,
    stack_of,
)
from attngen.spec.rope import Rope, length_limit

_MAX_LAYERS = 4096
_OLDER_NAMES = {"attention": FULL, "mamba": LINEAR}


class _ConfigObject(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


Config = str | os.PathLike[str] | Mapping[str, Any] | _ConfigObject


@dataclass(frozen=True)
class LayerKind:
    """Layers that share a spec. `name` is unique in the model, and safe as a file's stem."""

    name: str
    layers: tuple[int, ...]
    spec: Spec


def query_heads(config: Config, layer: int) -> int:
    """A spec holds only how many of them share a KV head."""
    model, settings = identify(load(config))
    return model.view(settings, layer).count("num_attention_heads")


def from_config(
    config: Config,
    *,
    layer: int = 0,
    dtype: str = "float32",
    layout: str = "bhsd",
    takes: Iterable[str] = (),
    absorbed: bool = False,
) -> Spec:
    """The spec of one layer of a published model, for unrotated q and k.

    Args:
        config: The path of a config.json or of its folder, a mapping, or an object with
            `to_dict()`. A multimodal config means its language model, and CLIP's or SigLIP's its
            vision tower; pass a sub-config for another tower.
        layer: Counted from 0. After an encoder's layers, each of its decoder's counts twice: for
            its own attention, and then for its attention to the encoder.
        takes: As for a `Spec`. A layer without RoPE leaves out the position arrays and tables.
            One with multi-axis RoPE always takes `rope_tables`.
        absorbed: For DeepSeek's and Kimi's models, attend to the latent cache itself: one KV head
            whose first columns are the values.

    Raises:
        UnsupportedError: The model type, the RoPE type or a setting is not modelled.
        InputError: The config cannot be read, or holds a bad value.
    """
    model, settings = identify(load(config))
    layer = checks.integer("layer", layer, 0, _layer_count(model, settings) - 1)
    if layer not in (others := _attending_layers(model, settings)):
        raise UnsupportedError(
            f"Layer {layer} is of the type {model.local_type}, which has no softmax attention. "
            f"Pass one of these as layer: {', '.join(map(str, others))}."
        )
    spec = _layer(model, settings, layer, _callers_fields(dtype, layout, takes))[1]
    return _absorbed(model, settings, spec) if checks.boolean("absorbed", absorbed) else spec


def _absorbed(model: Model, config: Settings, spec: Spec) -> Spec:
    """The scores are those of the expanded heads, so their scale stays."""
    if spec.rope is None or model.rotation is None or not model.rotation.latent:
        raise UnsupportedError("This model has no latent cache, so leave absorbed out.")
    rank = config.count("kv_lora_rank", 1, MAX_HEAD_DIM)
    return replace(
        spec,
        head_dim=rank + config.count("qk_rope_head_dim"),
        v_head_dim=rank,
        v_in_k=True,
        q_heads_per_kv=config.count("num_attention_heads"),
        scale=default_scale(spec),
        rope=replace(spec.rope, dim_offset=rank),
    )


def layer_kinds(
    config: Config,
    *,
    dtype: str = "float32",
    layout: str = "bhsd",
    takes: Iterable[str] = (),
    absorbed: bool = False,
) -> list[LayerKind]:
    """One entry for each distinct spec that `from_config` gives, in the order of the layers."""
    model, settings = identify(load(config))
    callers = _callers_fields(dtype, layout, takes)
    found: dict[tuple[str, Spec], list[int]] = {}
    for layer in _attending_layers(model, settings):
        layer_type, spec = _layer(model, settings, layer, callers)
        spec = _absorbed(model, settings, spec) if checks.boolean("absorbed", absorbed) else spec
        found.setdefault((layer_type, spec), []).append(layer)
    kinds, seen = [], Counter[str]()
    for (layer_type, spec), layers in found.items():
        seen[layer_type] += 1
        name = layer_type if seen[layer_type] == 1 else f"{layer_type}_{seen[layer_type]}"
        kinds.append(LayerKind(name, tuple(layers), spec))
    return kinds


def _layer_count(model: Model, config: Settings) -> int:
    layers, key = config.count("num_hidden_layers", 1, _MAX_LAYERS), model.decoder_layers
    if key is None:
        return layers
    return layers + 2 * (config.count(key, 0, _MAX_LAYERS) if config.has(key) else layers)


def _attending_layers(model: Model, config: Settings) -> list[int]:
    layers = list(range(_layer_count(model, config)))
    if model.local_type in (LINEAR, CONV):
        layers = [layer for layer in layers if _layer_type(model, config, layer) == FULL]
    if not layers:
        raise UnsupportedError("No layer of this model has softmax attention.")
    return layers


def _callers_fields(dtype: str, layout: str, takes: Any) -> Fields:
    checked = Spec(dtype=dtype, layout=layout, takes=takes, rope=Rope(style="half"))
    return dict(dtype=checked.dtype, layout=checked.layout, takes=checked.takes)


def _layer(model: Model, config: Settings, layer: int, callers: Fields) -> tuple[str, Spec]:
    if config.get("per_layer_config") and "per_layer_config" not in model.defaults:
        config.refuse("per_layer_config")
    config = model.view(config, layer)
    layer_type = _layer_type(model, config, layer)
    fields: Fields = {"causal": True, "rope": None, **_heads(config), **callers}
    if model.rotation is not None and model.rotation.skips != layer_type:
        fields |= rope_fields(config, model.rotation, layer_type, fields["head_dim"])
    fields |= model.fields(config, layer)
    fields |= _mask(config, layer_type, fields["causal"])
    return layer_type, Spec(**fields | _positions(model, fields))


def _mask(config: Settings, layer_type: str, is_usually_causal: bool) -> Fields:
    causal = config.flag("is_causal") if config.has("is_causal") else is_usually_causal
    if causal != is_usually_causal and (causal or layer_type == CHUNKED):
        config.refuse("is_causal", DISPUTED)
    if layer_type == CHUNKED:
        return {"mask_mod": variants.chunks(config.count("attention_chunk_size"))}
    if layer_type != SLIDING:
        return {"causal": causal}
    # A causal window counts the query's own key. An encoder's has half on each side, and one that
    # is_causal has opened has the whole.
    size = config.count("sliding_window")
    side = size if is_usually_causal else size // 2
    return {"causal": causal, "window": (size - 1, 0) if causal else (side, side)}


def _positions(model: Model, fields: Fields) -> Fields:
    """Settles how a call gives RoPE its positions."""
    rope, takes = fields["rope"], fields["takes"]
    if rope is None:
        return {"takes": tuple(name for name in takes if name not in ROPE_TAKES)}
    if model.scales_by_position and "score_mod" in fields and "q_positions" in takes:
        raise UnsupportedError(
            "This model scales each query by its position, and a score function cannot read "
            "q_positions. Leave them out of takes, or set llama_4_scaling_beta to 0 and scale q."
        )
    if rope.axes is not None:
        return {"takes": (*takes, "rope_tables")}
    if "rope_tables" not in takes:
        return {}
    if rope.scaling is not None and not length_limit(rope):
        raise InputError(
            "This layer's RoPE is scaled, and rope_tables would replace that. Leave them out of "
            "takes, or change the spec with dataclasses.replace."
        )
    return {"rope": replace(rope, scaling=None)}


def _layer_type(model: Model, config: Settings, layer: int) -> str:
    if model.decoder_layers:
        return stack_of(config, layer)
    if not (config.has("layer_types") and "layer_types" in model.defaults):
        return model.local_type if model.is_local(config, layer) else FULL
    listed = config.by_layer("layer_types")[layer]
    if (name := _OLDER_NAMES.get(str(listed), listed)) not in (FULL, model.local_type):
        config.refuse("layer_types", f"and this model_type has no {checks.shown(listed)}")
    return FULL if name == FULL else model.local_type


def _heads(config: Settings) -> Fields:
    heads = config.count("num_attention_heads")
    even_split = {"head_dim": config.count("hidden_size") // heads, "num_key_value_heads": heads}
    head_dim, kv_heads = (
        config.count(key) if key in config.defaults and config.has(key) else size
        for key, size in even_split.items()
    )
    if "rope_theta" in config.defaults and config.get("head_dim") not in (None, head_dim):
        config.refuse("head_dim", "which this model's RoPE reads and its projections do not")
    if heads % kv_heads:
        raise InputError(
            f"{config.name('num_attention_heads')}, {heads}, must be a multiple of its "
            f"num_key_value_heads, {kv_heads}."
        )
    name = f"{config.name('head_dim')} (by default hidden_size over the number of heads)"
    head_dim = checks.integer(name, head_dim, 1, MAX_HEAD_DIM)
    return dict(head_dim=head_dim, q_heads_per_kv=heads // kv_heads)
