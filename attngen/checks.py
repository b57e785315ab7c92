"""Checks of single values, each raising an error that names the argument."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from attngen.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)
_LONGEST_NAME = 100
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 3, 60


def shown(value: object) -> str:
    """`value` as it should appear in a message: short, however large it is."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits.
        return "a huge number"


def suggestion(word: object, choices: Iterable[str]) -> str:
    by_spelling = {choice.lower(): choice for choice in choices}
    start = word[:_LONGEST_NAME].lower() if isinstance(word, str) else ""
    close = difflib.get_close_matches(start, by_spelling, n=1)
    return f" Did you mean {by_spelling[close[0]]!r}?" if close else ""


def is_slip(word: str, meant: str) -> bool:
    """Whether they differ by no more than case, dashes, and one letter or swap of two."""
    word, meant = (x.strip().lower().replace("-", "_") for x in (word, meant))
    if abs(len(word) - len(meant)) > 1:
        return False
    same = len(list(takewhile(bool, map(str.__eq__, word, meant))))
    a, b = word[same:], meant[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a[1::-1] + a[2:] == b


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    names = ", ".join(map(repr, choices))
    raise InputError(
        f"{name} must be one of {names}; found {shown(value)}.{suggestion(value, choices)}"
    )


def known_keys(what: str, keys: Iterable[object], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            hint = suggestion(key, known) or f" The choices are: {', '.join(known)}."
            raise InputError(f"Unknown {what} {shown(key)}.{hint}")


def record(
    what: str, value: object, known: Collection[str] | None = None, needs: Collection[str] = ()
) -> dict[str, Any]:
    """A JSON object without its nulls, which mean "left out". With no `known`, any key will do."""
    if not isinstance(value, dict):
        raise InputError(f"The {what} must be a JSON object; found {shown(value)}.")
    given = {key: item for key, item in value.items() if item is not None}
    if known is not None:
        known_keys(f"{what} key", given, known)
    for key in needs:
        if key in given:
            continue
        others = [other for other in list(given)[:100] if other not in (known or needs)]
        near = [other for other in others if suggestion(other, [key])]
        hint = f" Is {shown(near[0])} misspelt?" if near else ""
        raise InputError(f"The {what} lacks {key!r}{', which is null' * (key in value)}.{hint}")
    return given


def format_version(what: str, value: object, newest: int) -> None:
    if (version := integer(f"The {what}'s version", value, 1)) > newest:
        raise InputError(
            f"The {what} has version {shown(version)}, from a newer attngen. Upgrade this one."
        )


def listed(name: str, value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list; found {shown(value)}.")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text; found {shown(value)}.")
    return value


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
    # Dividing by a smaller one could overflow even float64.
    if number < 1 / FLOAT32_MAX:
        raise InputError(f"{name} is too small for float32; found {shown(value)}.")
    return number


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False; found {shown(value)}.")
    return bool(value)
