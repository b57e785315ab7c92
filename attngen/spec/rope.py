"""Rotary position embedding: which columns turn, and how fast."""

from collections.abc import Container, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from attngen.base import checks
from attngen.base.arrays import Array, to_host, view_of
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec.scaling import KINDS, Dynamic, LongRoPE, Scaling, plain_frequencies

STYLES = ("half", "interleaved")
ROTATED = ("qk", "q")
# Radians a position. Beyond it, float64 no longer fixes the angle at a far position.
_FASTEST = 1e4


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The rotation that a kernel applies to unrotated q and k.

    Attributes:
        style: "half" pairs column i with i + dim / 2, and "interleaved" pairs 2i with 2i + 1.
        base: Pair i turns by `base ** (-2i / dim)` radians a position, before `scaling`.
        dim: How many columns turn. If left out, all from `dim_offset` on.
        dim_offset: The first column that turns.
        scaling: A schedule from `attngen.scaling`.
        rotate: "qk", or "q" for a cache that holds rotated keys.
        axes: For tokens with several positions, such as time, row and column: which of them each
            pair turns with. `tables_at` reads it, and without tables they are all one.
    """

    style: str
    base: float = 10000
    dim: int | None = None
    dim_offset: int = 0
    scaling: Scaling | None = None
    rotate: str = "qk"
    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        checked = {
            "style": checks.one_of("Rope's style", self.style, STYLES),
            "base": checks.positive("Rope's base", self.base),
            "dim": None if self.dim is None else checks.integer("Rope's dim", self.dim, 1, 512),
            "dim_offset": checks.integer("Rope's dim_offset", self.dim_offset, 0, 574),
            "rotate": checks.one_of("Rope's rotate", self.rotate, ROTATED),
            "axes": None if self.axes is None else _axes(self.axes),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if not isinstance(self.scaling, Scaling | None):
            raise InputError(
                f"scaling must come from attngen.scaling; found {checks.shown(self.scaling)}."
            )
        if self.rotate == "q":
            require_one_list(self, 'rotate="q"')
        if self.axes is not None and (switch_position(self) or length_limit(self)):
            raise UnsupportedError(
                "A Rope with axes cannot have frequencies that change with the length. Leave its "
                "scaling out, and pass the model's cos and sin as rope_tables."
            )
        if self.dim is not None:
            # Plain frequencies are at most 1. Not computing them lets torch.compile follow this.
            is_plain = self.scaling is None and self.base >= 1
            (rotated_width if is_plain else frequency_lists)(self, self.dim_offset + self.dim)

    def inv_freq(self, head_dim: int, *, length: int = 1) -> Array:
        """Radians a position for each pair, in float64. `length` picks LongRoPE's list."""
        lists, switch = frequency_lists(self, head_dim), switch_position(self)
        length = checks.integer("length", length, 1)
        check_length(self, length)
        return lists[switch is not None and length > switch]

    def tables(self, length: int, head_dim: int) -> tuple[Array, Array]:
        """cos and sin for the positions below `length`: float32, each [length, dim / 2]."""
        length = checks.integer("length", length, 1, 2**31)
        return self._tables(np.arange(length)[:, None], head_dim)

    def tables_at(self, positions: Any, head_dim: int) -> tuple[Array, Array]:
        """cos and sin with a row for each token, from integers [axes, tokens].

        A batch, as [axes, batch, length], gives its sequences' rows one after the other.
        """
        given, count = to_host(view_of("positions", positions)), max(self.axes or [0]) + 1
        # A narrow head may have no pair for the last axis.
        fits = given.ndim > 1 and (len(given) >= count if self.axes else len(given) == 1)
        if not (fits and given.size and given.dtype.kind in "iu"):
            raise InputError(
                f"positions must be integers [axes, tokens], and this Rope's axes number {count}; "
                f"found {given.dtype} {given.shape}."
            )
        return self._tables(given.reshape(len(given), -1)[list(self.axes or [0])].T, head_dim)

    def _tables(self, positions: Array, head_dim: int) -> tuple[Array, Array]:
        """`positions` is [rows, pairs], or [rows, 1]."""
        angles = positions * self.inv_freq(head_dim, length=max(int(positions.max()), 0) + 1)
        cos, sin = ((magnitude(self) * f(angles)).astype(np.float32) for f in (np.cos, np.sin))
        return cos, sin


def _axes(axes: object) -> tuple[int, ...]:
    listed = checks.listed("Rope's axes", axes)
    return tuple(checks.integer("An entry of Rope's axes", axis, 0, 7) for axis in listed)


def as_rope(rope: object) -> Rope | None:
    if not isinstance(rope, Rope | None):
        raise InputError(
            f'rope must be an attngen.Rope, such as Rope(style="half"); found {checks.shown(rope)}.'
        )
    return rope


def rotated_width(rope: Rope, head_dim: int) -> int:
    width = rope.dim or checks.integer("head_dim", head_dim, 1, 576) - rope.dim_offset
    if width <= 0 or rope.dim_offset + width > checks.integer("head_dim", head_dim, 1):
        raise InputError(
            f"Rope's dim_offset {rope.dim_offset} and dim {rope.dim} do not fit in a head_dim of "
            f"{head_dim}."
        )
    if width % 2:
        raise InputError(f"RoPE turns pairs, so its width must be even; found {width}. Set dim.")
    if rope.axes is not None and len(rope.axes) != width // 2:
        raise InputError(
            f"Rope's axes need an entry for each of the {width // 2} pairs; found {len(rope.axes)}."
        )
    return width


def frequency_lists(rope: Rope, head_dim: int) -> list[Array]:
    """One list, or LongRoPE's short and long one."""
    width = rotated_width(rope, head_dim)
    with np.errstate(all="ignore"):
        if rope.scaling is None:
            lists = [plain_frequencies(rope.base, width)]
        else:
            lists = rope.scaling._frequencies(rope.base, width)
    if not (fastest := np.abs(lists).max()) <= _FASTEST:
        raise InputError(
            f"This Rope turns by {fastest:g} radians a position; the limit is {_FASTEST:g}. "
            "Check its base and factors."
        )
    return lists


def magnitude(rope: Rope) -> float:
    return 1.0 if rope.scaling is None else rope.scaling._magnitude()


def switch_position(rope: Rope) -> int | None:
    """The first position that makes a call use the long list, if there are two."""
    scaling = rope.scaling
    return (
        scaling.original_length if isinstance(scaling, LongRoPE) and scaling.long_factors else None
    )


def length_limit(rope: Rope | None) -> int | None:
    """How many positions the frequencies hold for, if not for all."""
    return rope.scaling.original_length if rope and isinstance(rope.scaling, Dynamic) else None


def check_length(rope: Rope | None, length: int) -> None:
    if (limit := length_limit(rope)) is not None and length > limit:
        raise UnsupportedError(
            f"Dynamic RoPE changes its base beyond {limit} positions, and this call may reach "
            f"{length}. Set the Rope's scaling to None, and pass the model's cos and sin as "
            "rope_tables."
        )


def require_known_positions(rope: Rope, takes: Container[str]) -> None:
    """A limit is checked before a launch, so it cannot be left to values on a device."""
    for name in ("q_positions", "kv_positions", "q_offset"):
        if (limit := length_limit(rope)) is not None and name in takes:
            raise UnsupportedError(
                f"Dynamic RoPE changes its base beyond {limit} positions, which cannot be checked "
                f"in an array of {name}. Take rope_tables too, with the Rope's scaling set to None."
            )


def require_one_list(rope: Rope, user: str) -> None:
    if switch_position(rope) is not None:
        raise InputError(
            f"{user} keeps rotated keys in a cache, so LongRoPE cannot switch between two lists. "
            "Pin one: pass it as `factors`, and set long_factors=None."
        )


def rope_record(rope: Rope) -> dict[str, Any]:
    record = vars(rope).copy()
    # Without them it is the record that tuning results are stored under.
    if (axes := record.pop("axes")) is not None:
        record["axes"] = list(axes)
    if rope.scaling is not None:
        kind = next(name for name, type in KINDS.items() if isinstance(rope.scaling, type))
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(rope.scaling).items()}
        record["scaling"] = {"type": kind} | values
    return record


def rope_from_record(record: object) -> Rope:
    options = _options(Rope, record)
    if "scaling" in options:
        options["scaling"] = scaling_from_record(options["scaling"])
    return Rope(**options)


def scaling_from_record(record: object) -> Scaling:
    options = checks.record("scaling", record, needs=["type"])
    kind = KINDS[checks.one_of("The scaling's type", options.pop("type"), KINDS)]
    scaling: Scaling = kind(**_options(kind, options))
    return scaling


def _options(kind: type[Any], record: object) -> dict[str, Any]:
    options = checks.record(kind.__name__, record, [field.name for field in fields(kind)])
    for field in fields(kind):
        if field.default is MISSING and field.name not in options:
            raise InputError(f"{kind.__name__} needs its {field.name}.")
    return options
