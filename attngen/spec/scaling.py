"""Schedules that stretch RoPE to longer contexts. docs/rope.md gives their formulas."""

import decimal
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from attngen.base import checks
from attngen.base.arrays import Array, to_host, view_of
from attngen.base.errors import InputError

CONVENTIONS = ("transformers", "baracuda")
_MOST_PAIRS = 256


class Scaling(ABC):
    @abstractmethod
    def _frequencies(self, base: float, dim: int) -> list[Array]:
        """Radians for each position and pair. A second list is for long calls."""

    def _magnitude(self) -> float:
        return 1.0

    def _check(self, **checkers: Callable[[str, Any], object]) -> None:
        for name, check in checkers.items():
            value = check(f"{type(self).__name__}'s {name}", getattr(self, name))
            object.__setattr__(self, name, value)

    def _check_order(self, low: str, high: str) -> None:
        if (a := getattr(self, low)) > (b := getattr(self, high)):
            name = type(self).__name__
            raise InputError(f"{name}'s {low} must not exceed its {high}; found {a:g} and {b:g}.")

    def _listed(self, name: str, dim: int) -> Array:
        if len(values := getattr(self, name)) != dim // 2:
            raise InputError(
                f"{type(self).__name__}'s {name} must have one entry for each of the {dim // 2} "
                f"pairs in a rotated width of {dim}; found {len(values)}."
            )
        return np.array(values)


@dataclass(frozen=True)
class Linear(Scaling):
    """Divides every frequency by `factor`."""

    factor: float

    def __post_init__(self) -> None:
        self._check(factor=checks.positive)

    def _frequencies(self, base: float, dim: int) -> list[Array]:
        return [plain_frequencies(base, dim) / self.factor]


@dataclass(frozen=True)
class Llama3(Scaling):
    """Divides by `factor` the pairs that turn under `low` times in `original_length` positions.

    Those that turn over `high` times are kept, and those between are blended.
    """

    factor: float
    original_length: int
    low: float = 1
    high: float = 4

    def __post_init__(self) -> None:
        self._check(factor=checks.positive, original_length=_length)
        self._check(low=checks.positive, high=checks.positive)
        self._check_order("low", "high")

    def _frequencies(self, base: float, dim: int) -> list[Array]:
        plain = plain_frequencies(base, dim)
        turns = self.original_length * plain / math.tau
        return [_blend(plain, self.factor, 1 - _ramp(turns, self.low, self.high))]


@dataclass(frozen=True)
class YaRN(Scaling):
    """Like `Llama3`, between `alpha` and `beta` turns, and with a magnitude on cos and sin.

    Attributes:
        truncate: Round the ramp's ends outward to whole pairs. For "transformers" only.
        magnitude: Multiplies cos and sin. None: as the convention says.
        convention: "transformers", which published models need, or "baracuda".
    """

    factor: float
    original_length: int
    alpha: float = 1
    beta: float = 32
    truncate: bool = True
    magnitude: float | None = None
    convention: str = "transformers"

    def __post_init__(self) -> None:
        self._check(factor=checks.positive, original_length=_length, truncate=checks.boolean)
        self._check(alpha=checks.positive, beta=checks.positive, convention=_convention)
        self._check(magnitude=_optional(checks.positive))
        self._check_order("alpha", "beta")

    def _frequencies(self, base: float, dim: int) -> list[Array]:
        plain = plain_frequencies(base, dim)
        if self.convention == "baracuda":
            turns = self.original_length * plain / math.tau
            return [_blend(plain, self.factor, 1 - _ramp(turns, self.alpha, self.beta))]
        if base <= 1:
            raise InputError(f"YaRN needs a base above 1; found {base:g}.")
        first, last = (
            dim / 2 * math.log(self.original_length / (turns * math.tau), base)
            for turns in (self.beta, self.alpha)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        ramp = _ramp(np.arange(dim // 2), max(first, 0), min(last, dim - 1))
        return [_blend(plain, self.factor, ramp)]

    def _magnitude(self) -> float:
        growth = 1 + 0.1 * math.log(max(self.factor, 1))
        return self.magnitude or (growth**-0.5 if self.convention == "baracuda" else growth)


@dataclass(frozen=True)
class LongRoPE(Scaling):
    """One factor for each pair. "transformers" divides by it, and "baracuda" multiplies.

    Attributes:
        long_factors: Replace `factors` for a whole call once a position reaches `original_length`.
        factor: How far the context was stretched, which sets the default magnitude.
        magnitude: Multiplies cos and sin. None: as the convention says.
    """

    factors: Sequence[float]
    long_factors: Sequence[float] | None = None
    original_length: int | None = None
    factor: float | None = None
    magnitude: float | None = None
    convention: str = "transformers"

    def __post_init__(self) -> None:
        each = _each(checks.positive)
        self._check(factors=each, long_factors=_optional(each), original_length=_optional(_length))
        self._check(factor=_optional(checks.positive), magnitude=_optional(checks.positive))
        self._check(convention=_convention)
        if self.convention == "baracuda" and (self.long_factors or self.factor):
            raise InputError('The "baracuda" LongRoPE has one list, and no long_factors or factor.')
        if self.long_factors and self.original_length is None:
            raise InputError("LongRoPE needs original_length, to know when long_factors apply.")
        if self.factor and not self.magnitude and (self.original_length or 0) < 2:
            raise InputError("LongRoPE needs an original_length above 1 beside its factor.")

    def _frequencies(self, base: float, dim: int) -> list[Array]:
        power = 1 if self.convention == "baracuda" else -1
        names = ["factors", *["long_factors"] * bool(self.long_factors)]
        return [plain_frequencies(base, dim) * self._listed(name, dim) ** power for name in names]

    def _magnitude(self) -> float:
        stretch = max(self.factor or 1, 1)
        return self.magnitude or math.sqrt(1 + math.log(stretch, max(self.original_length or 0, 2)))


@dataclass(frozen=True)
class Dynamic(Scaling):
    """Dynamic NTK scaling while it changes nothing. Calls beyond `original_length` are refused."""

    original_length: int

    def __post_init__(self) -> None:
        self._check(original_length=_length)

    def _frequencies(self, base: float, dim: int) -> list[Array]:
        return [plain_frequencies(base, dim)]


@dataclass(frozen=True)
class Frequencies(Scaling):
    """The caller's own radians for each position and pair. The Rope's base is not used."""

    inv_freq: Sequence[float]
    magnitude: float = 1

    def __post_init__(self) -> None:
        self._check(inv_freq=_each(checks.finite), magnitude=_optional(checks.positive))

    def _frequencies(self, base: float, dim: int) -> list[Array]:
        return [self._listed("inv_freq", dim)]

    def _magnitude(self) -> float:
        return self.magnitude or 1.0


KINDS: dict[str, type[Any]] = {
    "linear": Linear,
    "llama3": Llama3,
    "yarn": YaRN,
    "longrope": LongRoPE,
    "frequencies": Frequencies,
    "dynamic": Dynamic,
}


def plain_frequencies(base: float, dim: int) -> Array:
    return np.array(_falling_powers(base, dim))


@lru_cache(maxsize=64)
def _falling_powers(base: float, dim: int) -> tuple[float, ...]:
    """In decimal, since numpy's last bit depends on the CPU, and emitted source must not."""
    with decimal.localcontext(decimal.Context(prec=34)):
        ratio = decimal.Decimal(base) ** (decimal.Decimal(-2) / dim)
        return tuple(float(ratio**pair) for pair in range(dim // 2))


def _ramp(x: Array, start: float, end: float) -> Array:
    """From 0 at `start` to 1 at `end`; a step where they are equal, as they are in Llama 4."""
    return np.asarray(
        x > start if start == end else np.clip((x - start) / (end - start), 0, 1), float
    )


def _blend(plain: Array, factor: float, share: Array) -> Array:
    return np.asarray((1 - share) * plain + share * plain / factor)


def _length(name: str, value: object) -> int:
    return checks.integer(name, value, 1, 2**31 - 1)


def _convention(name: str, value: object) -> str:
    return checks.one_of(name, value, CONVENTIONS)


def _optional(check: Callable[[str, Any], object]) -> Callable[[str, Any], object]:
    return lambda name, value: None if value is None else check(name, value)


def _each(check: Callable[[str, Any], float]) -> Callable[[str, Any], object]:
    def check_all(name: str, values: Any) -> tuple[float, ...]:
        if not isinstance(values, list | tuple) and hasattr(values, "shape"):
            array = to_host(view_of(name, values))
            values = (array.astype(float) if array.dtype.name == "bfloat16" else array).tolist()
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"{name} must be a list of numbers; found {checks.shown(values)}.")
        if len(values) > _MOST_PAIRS:
            raise InputError(
                f"{name} must have one entry for each pair, and no head has over {_MOST_PAIRS}; "
                f"found {len(values)}."
            )
        return tuple(check(f"{name}[{index}]", value) for index, value in enumerate(values))

    return check_all
