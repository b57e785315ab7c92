"""Let two parts of one WGSL source come from the same templates, since WGSL has no namespaces."""

import re

_DECLARED = re.compile(r"^(?:fn|struct|alias|const|var<\w+>) (\w+)", re.MULTILINE)
_COMMENT_OR_WORD = re.compile(r"^ *//.*\n| *//.*|\.?\w+", re.MULTILINE)


def named_apart(part: str, other: str, prefix: str) -> str:
    """`part`, with `prefix` before each name that both declare, in that name's own case.

    What `other` says of its declarations is not said again.
    """
    taken = set(_DECLARED.findall(part)) & set(_DECLARED.findall(other))

    def renamed(found: re.Match[str]) -> str:
        if "//" in (text := found[0]):
            is_in_a_function = text.startswith(" ") and text.endswith("\n")
            return "" if text in other and not is_in_a_function else text
        if text not in taken:
            return text
        if text.isupper():
            return f"{prefix.upper()}_{text}"
        return prefix.title() + text if text[0].isupper() else f"{prefix}_{text}"

    return _COMMENT_OR_WORD.sub(renamed, part)
