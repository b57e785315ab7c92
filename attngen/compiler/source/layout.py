"""Lay out lines whose length is known only once they are folded."""

import re

_WIDTH = 100
_SHORT_FUNCTION = re.compile(
    r"^((?:fn|DEVICE|struct) .*\{)\n  (return .*;|\w+: \w+),?\n\}$", re.MULTILINE
)
_BREAK = re.compile(r"[(\[]|[)\]]|(?:,|;| [-+*?:|{]| &&| \|\||(?<=\))(?= \w)) ")
_RANKS = {" ": 2, " { ": 2, "; ": 2, ", ": 1, " * ": -1}


def laid_out(source: str) -> str:
    source = _SHORT_FUNCTION.sub(lambda x: _joined(x) if len(x[0]) - 2 <= _WIDTH else x[0], source)
    source = re.sub(r"(?m)^((?:fn|DEVICE|struct) .*\}\n)\n+(?=(?:fn|DEVICE) .*\}\n)", r"\1", source)
    source = re.sub(r"(?m)^// ---- .*\n+(?=// ---- |\Z)", "", source)
    source = re.sub(rf"(?m)^.{{{_WIDTH + 1},}}", lambda x: _wrapped(x[0]), source)
    return re.sub(r"\n{3,}", "\n\n", source).strip() + "\n"


def _joined(function: re.Match[str]) -> str:
    return f"{function[1]} {function[2]} }}"


def _wrapped(line: str) -> str:
    """Breaks outside as many brackets as it can, and aligns what follows with the last one open."""
    if "//" in line or '"' in line.replace('"C"', ""):
        return line
    hanging = len(line) - len(line.lstrip()) + 4
    lead = re.match(r" *(?:return |[^(]*? [|+]?= )", line)
    columns, breaks = [lead.end() if lead else hanging], []
    for mark in _BREAK.finditer(line):
        if mark[0] in "([":
            columns.append(mark.end())
        elif mark[0] in ")]":
            columns = columns[:-1] or columns
        else:
            aligns = columns[-1] < _WIDTH // 2 and mark[0] not in (" ", " { ")
            rank = _RANKS.get(mark[0], 0)
            breaks.append((-len(columns), rank, mark.end(), columns[-1] if aligns else hanging))
    lines, start, indent = [], 0, 0
    while indent + len(line) - start > _WIDTH:
        fitting = [x for x in breaks if start < x[2] <= start - indent + _WIDTH + 1]
        if not fitting:
            break
        *_, end, column = max(fitting, key=lambda x: (indent + x[2] - start > _WIDTH // 2, x))
        lines.append(" " * indent + line[start : end - 1])
        start, indent = end, column
    return "\n".join([*lines, " " * indent + line[start:]])
