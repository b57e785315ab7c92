"""Checks of single values, each raising an error that names the argument."""

import difflib
import functools
import inspect
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import takewhile
from typing import Any, ParamSpec, TypeVar

import numpy as np

from attngen.base import foreign_names
from attngen.base.errors import InputError

FLOAT32_MAX = float(np.finfo(np.float32).max)
_LONGEST_NAME = 100
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 3, 60
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def shown(value: object) -> str:
    """`value` as it should appear in a message: short, however large it is."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits.
        return "a huge number"


def nearest(word: object, choices: Iterable[str]) -> str:
    """A loose guess, for names that carry no meaning of ours, such as the user's own."""
    by_spelling = {choice.lower(): choice for choice in choices}
    start = word[:_LONGEST_NAME].lower() if isinstance(word, str) else ""
    close = difflib.get_close_matches(start, by_spelling, n=1)
    return f" Did you mean {by_spelling[close[0]]!r}?" if close else ""


def respelling(word: object, choices: Iterable[str]) -> str:
    """For names of which many are real and close together: only case and dashes may differ."""
    same = [x for x in choices if isinstance(word, str) and _letters(x) == _letters(word)]
    return f" Did you mean {same[0]!r}?" if same else ""


def suggestion(word: object, choices: Collection[str]) -> str:
    """The choice that `word` is a synonym or a misspelling of, and never merely a similar one."""
    if not isinstance(word, str):
        return ""
    word = word[:_LONGEST_NAME]
    if word.lower() in foreign_names.VALUES and word.lower() not in choices:
        ours = foreign_names.VALUES[word.lower()]
        return f" Did you mean {ours!r}?" if ours in choices else ""
    return respelling(word, choices) or nearest(word, (x for x in choices if _is_typo(word, x)))


def _letters(word: str) -> str:
    return re.sub(r"[-_\s]", "", word.lower())


def _is_typo(word: str, meant: str) -> bool:
    """Another first letter or another number makes another name: k_offset, sm_70, llama4."""
    ends = {(x[:1], *re.findall(r"\d.*", x)) for x in map(_letters, (word, meant))}
    return len(word) > 3 and len(ends) == 1 and is_slip(word, meant)


def key_hint(key: object, known: Collection[str], spelt: Callable[[str], str] = repr) -> str:
    """What to write in place of `key`. `spelt` shows one of `known` as the user would write it."""
    name = key.lower() if isinstance(key, str) else ""
    if name not in foreign_names.KEYS or name in known:
        return re.sub(r"'(.*)'", lambda meant: spelt(meant[1]), suggestion(key, known))
    ours, note = foreign_names.KEYS[name]
    if ours is None:
        return f" {note}"
    if ours in known:
        return f" Its equivalent is {spelt(ours)}. {note}".rstrip()
    place = (
        "a field of the Spec"
        if ours in foreign_names.SPEC_ONLY
        else "given with attention's arrays"
    )
    return f" Its equivalent is {ours!r}, which is {place}. {note}".rstrip()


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
            hint = key_hint(key, known) or f" The choices are: {', '.join(known)}."
            raise InputError(f"Unknown {what} {shown(key)}.{hint}")


def explaining_keywords(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Python's own error for an unknown keyword guesses by spelling, or gives no help at all."""
    known = {name: None for name in inspect.signature(function).parameters if name != "self"}

    @functools.wraps(function)
    def explained(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if not keywords.keys() <= known.keys():
            known_keys("keyword", keywords, known)
        return function(*args, **keywords)

    return explained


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
        near = [other for other in others if nearest(other, [key])]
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
