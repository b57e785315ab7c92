"""Which model a config means, where it may wrap several."""

from dataclasses import replace

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec.configs.models import MODELS, Model
from attngen.spec.configs.settings import Settings

_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
# Wrappers that fix the key and the type of their tower, whatever type the file gives it.
TOWERS = {
    name: ("text_config", f"{name}_text")
    for name in ("llama4", "gemma3", "gemma4", "gemma4_unified", *_QWENS)
} | {name: ("vision_config", f"{name}_vision_model") for name in ("siglip", "siglip2", "clip")}
# The language model of other wrappers, where it does not name its own type.
USUAL_TEXT = {
    **dict.fromkeys(("llava", "llava_next", "llava_next_video", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl", "qwen2_audio"), "qwen2"),
    **dict.fromkeys(("mistral3", "idefics2"), "mistral"),
    "kimi_k25": "deepseek_v3",
}
# These were first published with the language model's keys at the top.
_ONCE_FLAT = ("qwen2_vl", "qwen2_5_vl")
# These lay a mask of their own over text, so the language model's config does not describe them.
_OWN_MASKS = (
    *("paligemma", "jev", "gemma4_assistant", "gemma4_unified_assistant"),
    *("grounding-dino", "mm-grounding-dino"),
)


def identify(config: Settings) -> tuple[Model, Settings]:
    """The config's model, and its settings with that model's defaults and key names."""
    name = _model_type(config)
    while name not in MODELS:
        name, config = _tower(name, config)
    model = MODELS[name]
    config = replace(config, defaults=model.defaults).aliased(model.aliases)
    unsettled = [own for own, usual in model.aliases.items() if usual not in config.given]
    config.check_spelling([*model.defaults, *unsettled])
    return model, config


def _tower(name: str, config: Settings) -> tuple[str, Settings]:
    if name in _OWN_MASKS:
        raise UnsupportedError(
            f"The model_type {name!r} replaces the mask of its language model. Pass its "
            "text_config, and put that mask into the spec, as with variants.prefix_lm."
        )
    key, tower = TOWERS.get(name, ("llm_config" if config.has("llm_config") else "text_config", ""))
    if name in _ONCE_FLAT and not config.has(key):
        read = config.given.keys() & MODELS[tower].defaults.keys()
        return tower, Settings({key: config.given[key] for key in read})
    if not (tower or name in USUAL_TEXT or config.has(key)):
        known = MODELS.keys() | TOWERS.keys()
        raise UnsupportedError(
            f"The model_type {checks.shown(name)} is not one that attngen knows."
            f"{checks.respelling(name, sorted(known))} For another model, write its Spec "
            f"yourself. The known ones are: {', '.join(sorted(known))}."
        )
    config.required(key)
    inner = config.section(key, model_type=USUAL_TEXT.get(name))
    if name == "clip":
        # An older spelling, which replaces the other.
        inner = config.section(f"{key}_dict") if config.has(f"{key}_dict") else inner
    tower = tower or _model_type(inner)
    return "deepseek_v3" if (name, tower) == ("kimi_k25", "kimi_k2") else tower, inner


def _model_type(config: Settings) -> str:
    if not isinstance(name := config.required("model_type"), str):
        raise InputError(f"{config.name('model_type')} must be a name; found {checks.shown(name)}.")
    return name
