"""Fold what a template's general form leaves trivial for one spec: zeros, ones and second names.

A first call waits for this, so each pattern starts with a literal and looks behind only from there.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

_END = r"(?![\w.(\[])"
# What is in a comment, or names a field, gives an empty word.
_WORD = re.compile(r"//.*|\.\w+|(\w+)\b(?!: )|\w+")
_LOCAL = re.compile(r"\n( +)(?:let|const (\w+)) (\w+) = ([^;]*);.*")
_ZERO = re.compile(rf"0(?<![\w.]0)(?<![/%*] 0) \* [\w.]+(?:\(p?\))?{_END}|i32\(0\)")
_NO_TERM = re.compile(
    rf" [-+] 0{_END}(?! [*/%])| \^ 0(?=[,;)])|0(?:(?<=[(\[]0)|(?<=[,=<>n] 0)) \+ "
)
# Around a name, or around the whole of an argument or a value. WGSL needs those around `a < b`.
_BRACKETS = re.compile(
    r"\((?:(?:(?<=[-+*/%=,^] \()|(?<=\(\())([\w.]+)\)(?= [-+*/%]|[,;)\]])"
    r"|(?:(?<= = \()|(?<=, \()|(?<=\w\(\()|(?<=return \())((?:[^()<,]|\([^()]*\))*)\)(?=[,;)]))"
)


@lru_cache(maxsize=1024)
def words_of(code: str) -> Counter[str]:
    return Counter(_WORD.findall(code))


def substituted(source: str, known: Mapping[str, str]) -> str:
    """Each read of a field in `known`, such as "p.first_row", becomes its value."""
    return re.sub(r"(?<![\w.])(?:p|tile)\.\w+\b(?! = )", lambda x: known.get(x[0], x[0]), source)


def without_ones(source: str) -> str:
    names = re.findall(r"\nconst(?:expr int)? (\w+) = 1;", source)
    one = f"(?:{'|'.join(['1', *names])}){_END}"
    source = re.sub(rf" [*/] {one}|([ (\[])(?<![/%*] ){one} \* ", r"\1", source)
    return re.sub(rf"([ (\[])(?<![/%*] )[\w.]+ % {one}", r"\g<1>0", source)


@lru_cache(maxsize=1024)
def folded(code: str) -> str:
    """One declaration, with no term that is zero and no local that is unread or a second name."""
    before = None
    while code != before:
        before = code
        code = _BRACKETS.sub(r"\1\2", _NO_TERM.sub("", _ZERO.sub("0", code)))
        words = words_of(code)
        for local in reversed(list(_LOCAL.finditer(code))):
            if code.startswith("struct") and len(local[1]) == 2:
                continue  # A member, which others may read.
            if words[local[3]] == 1 and not re.search(r", \w+ = |\+\+", local[4]):
                code = code[: local.start()] + code[local.end() :]
            elif local[2] in (None, "int") and re.fullmatch(r"0|(?:p\.)?[a-z]\w*", local[4]):
                code = _without_second_name(code, local)
    return code


def _without_second_name(code: str, local: re.Match[str]) -> str:
    _, _, name, value = local.groups()
    head, rest = code[: local.start()], code[local.end() :]
    end = next(x.start() for x in re.finditer(r"\n( *)\}", rest) if len(x[1]) < len(local[1]))
    fixed = re.findall(r"(?:let|const int) (\w+) =", head) + re.findall(r"(\w+): ", head)
    hiding = re.findall(r"(?:let|var|int|unsigned) (\w+)", rest[:end])
    if {name, value} & set(hiding) or not (value in fixed or value.startswith(("0", "p."))):
        return code
    return head + _WORD.sub(lambda x: value if x[1] == name else x[0], rest[:end]) + rest[end:]
