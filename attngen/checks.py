"""Checks of single values, each raising an error that names the argument."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable

import numpy as np

from attngen.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)


def shown(value: object) -> str:
    """`value` as it should appear in a message: short, however large it is."""
    return reprlib.repr(value)


def suggestion(word: object, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(map(repr, choices))
    raise InputError(
        f"{name} must be one of {listed}; found {shown(value)}.{suggestion(value, choices)}"
    )


def known_keys(what: str, keys: Iterable[object], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            hint = suggestion(key, known) or f" The choices are: {', '.join(known)}."
            raise InputError(f"Unknown {what} {shown(key)}.{hint}")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be an integer; found {shown(value)}.")
    number = int(value)
    if number < low or (high is not None and number > high):
        limits = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{name} must be {limits}; found {shown(number)}.")
    return number


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number; found {shown(value)}.")
    number = math.inf if abs(value) > 2**128 else float(value)  # type: ignore[operator]
    if not abs(number) <= FLOAT32_MAX:
        raise InputError(f"{name} must be finite in float32; found {shown(value)}.")
    return number


def positive(name: str, value: object) -> float:
    if (number := finite(name, value)) <= 0:
        raise InputError(f"{name} must be above 0; found {shown(value)}.")
    return number


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False; found {shown(value)}.")
    return bool(value)
