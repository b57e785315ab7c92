"""The spec of each layer of a model."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from attngen.base import checks
from attngen.base.errors import InputError
from attngen.spec import MAX_HEAD_DIM, ROPE_TAKES, Spec, variants
from attngen.spec.configs.models import Model, identify
from attngen.spec.configs.rotary import rope_fields
from attngen.spec.configs.settings import Settings, load
from attngen.spec.configs.traits import CHUNKED, FULL, SLIDING, Fields
from attngen.spec.rope import Rope

_MAX_LAYERS = 4096
# Keys that change attention in some model. Set in a config whose type does not read them, they
# suggest that other code runs this model.
_OFF_UNLESS_READ = (
    *("sliding_window", "attention_chunk_size", "use_bidirectional_attention", "alibi"),
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier"),
    *("rope_theta", "rope_scaling", "rope_parameters", "no_rope_layers", "use_mrope"),
    *("rope_interleave", "rope_interleaved", "rotary_dim", "rotary_pct"),
    *("dual_chunk_attention_config", "per_layer_config", "block_overrides"),
)
_ALWAYS_ON = ("rotary", "scale_attn_weights")


class _ConfigObject(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


Config = str | os.PathLike[str] | Mapping[str, Any] | _ConfigObject


@dataclass(frozen=True)
class LayerKind:
    """Layers that share a spec. `name` is unique in the model, and safe as a file's stem."""

    name: str
    layers: tuple[int, ...]
    spec: Spec


def from_config(
    config: Config,
    *,
    layer: int = 0,
    dtype: str = "float32",
    layout: str = "bhsd",
    takes: Iterable[str] = (),
) -> Spec:
    """The spec of one layer of a published model, for unrotated q and k.

    Args:
        config: The path of a config.json or of its folder, a mapping, or an object with
            `to_dict()`. A multimodal config means its language model, and SigLIP's means its vision
            tower; pass a sub-config for another tower.
        layer: Counted from 0.
        takes: As for a `Spec`. A layer without RoPE leaves out the position arrays and tables.

    Raises:
        UnsupportedError: The model type, the RoPE type or a setting is not modelled.
        InputError: The config cannot be read, or holds a bad value.
    """
    model, settings = identify(load(config))
    layer = checks.integer("layer", layer, 0, _layer_count(settings) - 1)
    return _layer(model, settings, layer, _callers_fields(dtype, layout, takes))[1]


def layer_kinds(
    config: Config, *, dtype: str = "float32", layout: str = "bhsd", takes: Iterable[str] = ()
) -> list[LayerKind]:
    """One entry for each distinct spec that `from_config` gives, in the order of the layers."""
    model, settings = identify(load(config))
    callers = _callers_fields(dtype, layout, takes)
    found: dict[Spec, tuple[str, list[int]]] = {}
    for layer in range(_layer_count(settings)):
        layer_type, spec = _layer(model, settings, layer, callers)
        found.setdefault(spec, (layer_type, []))[1].append(layer)
    kinds, seen = [], Counter[str]()
    for spec, (layer_type, layers) in found.items():
        seen[layer_type] += 1
        name = layer_type if seen[layer_type] == 1 else f"{layer_type}_{seen[layer_type]}"
        kinds.append(LayerKind(name, tuple(layers), spec))
    return kinds


def _layer_count(config: Settings) -> int:
    return config.count("num_hidden_layers", 1, _MAX_LAYERS)


def _callers_fields(dtype: str, layout: str, takes: Any) -> Fields:
    checked = Spec(dtype=dtype, layout=layout, takes=takes, rope=Rope(style="half"))
    return dict(dtype=checked.dtype, layout=checked.layout, takes=checked.takes)


def _layer(model: Model, config: Settings, layer: int, callers: Fields) -> tuple[str, Spec]:
    _refuse_unread_keys(model, config)
    config = model.view(config, layer)
    layer_type = _layer_type(model, config, layer)
    fields: Fields = {"causal": True, "rope": None, **_heads(config), **callers}
    if model.rotation is not None:
        fields |= rope_fields(config, model.rotation, layer_type, fields["head_dim"])
    fields |= model.fields(config, layer)
    if config.has("is_causal") and config.flag("is_causal") != fields["causal"]:
        config.refuse("is_causal")
    if layer_type == SLIDING:
        fields["window"] = _window(config, fields["causal"])
    elif layer_type == CHUNKED:
        fields["mask_mod"] = variants.chunks(config.count("attention_chunk_size"))
    if fields["rope"] is None:
        fields["takes"] = tuple(name for name in fields["takes"] if name not in ROPE_TAKES)
    elif fields["rope"].scaling is not None and "rope_tables" in fields["takes"]:
        raise InputError(
            "This layer's RoPE is scaled, and rope_tables would replace that. Leave them out of "
            "takes, or change the spec with dataclasses.replace."
        )
    return layer_type, Spec(**fields)


def _refuse_unread_keys(model: Model, config: Settings) -> None:
    read = {*model.defaults, *model.aliases}
    if config.get("use_sliding_window") is False:
        read.add("sliding_window")
    for key in _OFF_UNLESS_READ:
        if key not in read and config.get(key):
            config.refuse(key, "which this model_type does not read")
    for key in _ALWAYS_ON:
        if config.has(key) and not config.flag(key):
            config.refuse(key, "which this model_type does not read")


def _layer_type(model: Model, config: Settings, layer: int) -> str:
    listed = None
    if config.has("layer_types"):
        listed = config.by_layer("layer_types")[layer]
        if listed not in (FULL, model.local_type):
            config.refuse("layer_types", f"and this model_type has no {checks.shown(listed)}")
        if "layer_types" in model.defaults:
            return FULL if listed == FULL else model.local_type
    usual = model.local_type if model.is_local(config, layer) else FULL
    if listed not in (None, usual):
        config.refuse("layer_types", "which this model_type does not read")
    return usual


def _heads(config: Settings) -> Fields:
    heads = config.count("num_attention_heads")
    even_split = {"head_dim": config.count("hidden_size") // heads, "num_key_value_heads": heads}
    sizes = {key: config.count(key) if config.has(key) else n for key, n in even_split.items()}
    for key in sizes:
        if key not in config.defaults and sizes[key] != even_split[key]:
            config.refuse(key, "which this model_type does not read")
    head_dim, kv_heads = sizes.values()
    if heads % kv_heads:
        raise InputError(
            f"{config.name('num_attention_heads')}, {heads}, must be a multiple of its "
            f"num_key_value_heads, {kv_heads}."
        )
    name = f"{config.name('head_dim')} (by default hidden_size over the number of heads)"
    head_dim = checks.integer(name, head_dim, 1, MAX_HEAD_DIM)
    return dict(head_dim=head_dim, q_heads_per_kv=heads // kv_heads)


def _window(config: Settings, causal: bool) -> tuple[int, int]:
    """A causal window counts the query's own key. A two-sided one has half on each side."""
    size = config.count("sliding_window")
    return (size - 1, 0) if causal else (size // 2, size // 2)
