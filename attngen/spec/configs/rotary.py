"""A layer's Rope, from `rope_parameters` or from the older `rope_scaling` and `rope_theta`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec import scaling
from attngen.spec.configs.settings import Settings
from attngen.spec.configs.traits import FULL, Fields
from attngen.spec.rope import Rope

_SHARE, _ORIGINAL = "partial_rotary_factor", "original_max_position_embeddings"
_SECTIONS = "mrope_section"
_KEYS = (
    *("type", "rope_type", "rope_theta", _SHARE, _ORIGINAL, _SECTIONS),
    *("factor", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)


@dataclass(frozen=True)
class Rotation:
    """How a family rotates.

    Attributes:
        base_keys: For a family with one RoPE for each layer type, the old key of each base.
        scaled: The layer types that `rope_scaling` applies to in such a family.
        renamed: What the family means by a RoPE type's name.
        latent: DeepSeek's way: the last columns turn, and `mscale_all_dim` enters the scale.
        sections: Where tokens have a time, a row and a column: the default pairs for each.
        alternates: Those take turns pair by pair, instead of standing one after the other.
        skips: A layer type that has no RoPE.
        fixed: Parameters that the family's code does not take from the config.
    """

    style: str = "half"
    base_keys: Mapping[str, str] = field(default_factory=dict)
    scaled: tuple[str, ...] = (FULL,)
    renamed: Mapping[str, str] = field(default_factory=dict)
    latent: bool = False
    sections: tuple[int, ...] = ()
    alternates: bool = False
    skips: str | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)


def rope_fields(config: Settings, rotation: Rotation, layer_type: str, head_dim: int) -> Fields:
    rope = _parameters(config, rotation, layer_type).overridden(rotation.fixed)
    kind, base = _kind(rope, rotation), rope.positive("rope_theta")
    style, offset, fields = rotation.style, 0, {}
    if rotation.latent:
        style = "interleaved" if config.flag("rope_interleave") else "half"
        offset = config.count("qk_nope_head_dim", 0)
        if kind != "default" and rope.get("mscale_all_dim"):
            growth = _growth(_stretch(rope), rope.number("mscale_all_dim"))
            fields["scale"] = head_dim**-0.5 * growth**2
    width = head_dim if kind == "proportional" else _width(config, rope, kind, head_dim - offset)
    schedule = _SCHEDULES[kind](rope, width)
    dim = None if width == head_dim else width
    axes = _axes(rope, rotation, width // 2) if rotation.sections else None
    made = Rope(style=style, base=base, dim=dim, dim_offset=offset, scaling=schedule, axes=axes)
    return {"rope": made, **fields}


def _axes(rope: Settings, rotation: Rotation, pairs: int) -> list[int]:
    name = rope.name(_SECTIONS)
    given = rope.listed(_SECTIONS) if rope.has(_SECTIONS) else rotation.sections
    sizes = [checks.integer(f"{name}[{i}]", size, 0, 256) for i, size in enumerate(given)]
    if rotation.alternates:
        if len(sizes) < 3:
            raise InputError(f"{name} needs an entry for time, row and column; found {sizes}.")
        return [i % 3 if i < 3 * sizes[i % 3] else 0 for i in range(pairs)]
    if sum(sizes) != pairs:
        raise InputError(f"{name} must add up to the head's {pairs} pairs; found {sizes}.")
    return [i % 3 for i, size in enumerate(sizes) for _ in range(size)]


def _parameters(config: Settings, rotation: Rotation, layer_type: str) -> Settings:
    """The RoPE's own object, completed by the keys that may stand outside it."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if not config.has("rope_parameters"):
        new = replace(new, given=config.defaults.get("rope_parameters") or {})
    if rotation.base_keys:
        checks.known_keys("layer type in rope_parameters:", new.given, rotation.base_keys)
        rope = new.section(layer_type)
        if old.given and layer_type in rotation.scaled:
            rope = replace(old, given={**rope.given, **old.given})
    else:
        rope = old if old.given else new
    outer = {"rope_theta": rotation.base_keys.get(layer_type, "rope_theta"), _SHARE: _SHARE}
    defaults = {key: config.positive_or_none(name) for key, name in outer.items()}
    length = config.get("max_position_embeddings")
    defaults |= {"max_position_embeddings": length, _ORIGINAL: config.get(_ORIGINAL) or length}
    rope = replace(rope, defaults=defaults | {"truncate": True})
    if config.given.get(_ORIGINAL) is not None and not rotation.base_keys:
        rope = rope.overridden({_ORIGINAL: config.count(_ORIGINAL)})
    if old.given and config.given.get("rope_parameters") and not rotation.base_keys:
        # transformers would drop rope_parameters whole, and with it the model's base.
        for key in outer:
            if new.has(key) and new.get(key) != (rope.get(key) or 1):
                raise InputError(
                    f"{new.name(key)} is hidden by rope_scaling, which replaces rope_parameters. "
                    "Put all of the RoPE's keys into one of them."
                )
    return rope


def _kind(rope: Settings, rotation: Rotation) -> str:
    rope.check_spelling(_KEYS)
    key = "rope_type" if rope.has("rope_type") else "type"
    if not isinstance(kind := rope.get(key) if rope.has(key) else "default", str):
        raise InputError(f"{rope.name(key)} must be a name; found {checks.shown(kind)}.")
    kind = rotation.renamed.get(kind, kind)
    if kind not in _SCHEDULES:
        raise UnsupportedError(
            f"The RoPE type {checks.shown(kind)} is not one of {', '.join(_SCHEDULES)}."
            f"{checks.respelling(kind, _SCHEDULES)} For another type, write the "
            "Spec yourself, and pass the model's cos and sin as rope_tables."
        )
    return kind


def _width(config: Settings, rope: Settings, kind: str, columns: int) -> int:
    if _SHARE not in config.defaults:
        # In such a model only the schedules read the share, and transformers then fails.
        if kind != "default" and _share(rope) != 1:
            (rope if _SHARE in rope.given else config).refuse(_SHARE)
        rope = rope.overridden({_SHARE: 1})
    if "rotary_dim" in config.defaults:
        return config.count("rotary_dim", 2, columns)
    width = int(columns * _share(rope))
    if width == 0 or width % 2:
        raise InputError(
            f"RoPE turns pairs, and the config's head size and {_SHARE} leave {width} columns."
        )
    return width


def _share(rope: Settings) -> float:
    if (share := rope.positive_or_none(_SHARE) or 1.0) > 1:
        raise InputError(f"The config's {_SHARE} must be at most 1; found {share:g}.")
    return share


def _stretch(rope: Settings) -> float:
    given = rope.positive_or_none("factor")
    return given or rope.count("max_position_embeddings") / rope.count(_ORIGINAL)


def _growth(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _dynamic(rope: Settings, width: int) -> scaling.Dynamic:
    """The length is the model's, whatever the RoPE's own object says."""
    return scaling.Dynamic(Settings(rope.defaults).count("max_position_embeddings"))


def _llama3(rope: Settings, width: int) -> scaling.Llama3:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return scaling.Llama3(rope.positive("factor"), rope.count(_ORIGINAL), low, high)


def _yarn(rope: Settings, width: int) -> scaling.YaRN:
    factor, magnitude = _stretch(rope), rope.positive_or_none("attention_factor")
    if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        own, shared = (_growth(factor, rope.positive(key)) for key in ("mscale", "mscale_all_dim"))
        magnitude = own / shared
    return scaling.YaRN(
        factor,
        rope.count(_ORIGINAL),
        alpha=rope.positive("beta_slow") if rope.get("beta_slow") else 1,
        beta=rope.positive("beta_fast") if rope.get("beta_fast") else 32,
        truncate=rope.flag("truncate"),
        magnitude=magnitude,
    )


def _longrope(rope: Settings, width: int) -> scaling.LongRoPE:
    def factors(key: str) -> list[float]:
        if len(values := rope.listed(key)) != width // 2:
            raise InputError(f"{rope.name(key)} needs {width // 2} entries; found {len(values)}.")
        return [checks.positive(f"{rope.name(key)}[{i}]", value) for i, value in enumerate(values)]

    return scaling.LongRoPE(
        factors("short_factor"),
        factors("long_factor"),
        rope.count(_ORIGINAL),
        factor=_stretch(rope),
        magnitude=rope.positive_or_none("attention_factor"),
    )


def _proportional(rope: Settings, width: int) -> scaling.Frequencies:
    """Pairs span the whole head, and only the first share of them turn."""
    inv_freq = scaling.plain_frequencies(rope.positive("rope_theta"), width)
    inv_freq[int(_share(rope) * width // 2) :] = 0
    return scaling.Frequencies((inv_freq / (rope.positive_or_none("factor") or 1)).tolist())


_SCHEDULES: dict[str, Callable[[Settings, int], Any]] = {
    "default": lambda rope, width: None,
    "linear": lambda rope, width: scaling.Linear(rope.positive("factor")),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
