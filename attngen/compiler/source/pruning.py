"""Drop what no entry point reads: declarations, fields, parameters and identity functions.

Templates start each declaration in the first column, with its comment right above it.
"""

import re
from collections.abc import Callable, Collection, Iterable

from attngen.compiler.source.folding import folded, words_of

_DECLARATION = re.compile(
    r"((?://.*\n)*)"
    r"((?:(?:@(?!group)|template|extern).*(?<!\{)\n)?\S.*\n(?:(?:[ }]|#[ie]).*\n|\n(?= ))*|\n)"
)
_NAME = re.compile(
    r"(?:fn|struct|enum|using|alias|#define|var<.*?>) (?:alignas\(.*\) )?(\w+)"
    r"|^(?:const|DEVICE|__constant__|__device__).*? (?!__)(\w+)(?: =|[(\[])",
    re.MULTILINE,
)
_BRACKET = re.compile(r"(?P<open>[(\[{]|(?<=\w)<)|(?P<close>[)\]}]|(?<![ >-])>+)|,")
_FIELD_READ = re.compile(r"//.*|(\b\w+|)\.(?=([a-z]\w*)\b(?! = ))")


class Declaration:
    def __init__(self, comment: str, code: str) -> None:
        found = _NAME.search(code.partition("{")[0])
        # What is always kept, such as a section's title or an assertion, has no name.
        self.name: str = (found[1] or found[2]) if found else ""
        self.comment, self.code, self.words = comment, code, set(words_of(code))
        self.is_edited = True
        self.fields_read: set[tuple[str, str]] = set()
        """Each after the name that stands before its dot, if any does."""

    def edit(self, code: str) -> None:
        self.is_edited |= code != self.code
        self.code = code

    def fold(self) -> None:
        self.code, self.is_edited = folded(self.code), False
        self.words = set(words_of(self.code))
        self.fields_read = set(_FIELD_READ.findall(self.code))


def pruned(source: str, entries: list[str]) -> list[Declaration]:
    roots = ["", *entries]
    kept = reached([Declaration(*parts) for parts in _DECLARATION.findall(source)], roots)
    # What is dropped from one declaration may leave something unread in another.
    while edited := [x for x in kept if x.is_edited]:
        for declaration in edited:
            declaration.fold()
        kept = reached(kept, roots)
        for declaration in edited:
            if declaration.name not in roots:
                _drop_unread_parameters(declaration, kept)
        _drop_unread_fields(kept)
    return kept


def reached(declarations: list[Declaration], roots: Iterable[str]) -> list[Declaration]:
    names: set[str] = set()
    new = set(roots)
    while new:
        names |= new
        new = set().union(*(x.words for x in declarations if x.name in new)) - names - {""}
    return [x for x in declarations if x.name in names]


def _drop_unread_fields(kept: list[Declaration]) -> None:
    """A variable that is named after a struct is taken to be one."""
    structs = {x.name.lower(): x for x in kept if x.code.startswith("struct")}
    reads = set().union(*(x.fields_read for x in kept))
    for own, struct in structs.items():
        # C++ fills its other structs by position, or reads them as bytes.
        if struct.code.endswith("};\n") and own != "tile":
            continue
        read = {field for name, field in reads if name == own or name not in (*structs, "p")}
        fields = filter(None, re.findall(r"//.*|(\w+)[:;]\s", struct.code))
        unread = {place: field for place, field in enumerate(fields) if field not in read}
        for field in unread.values():
            setter = f"{own}.{field} = "
            for x in (struct, *(x for x in kept if setter in x.code)):
                starts = (f"{field}: ", f"int {field};") if x is struct else setter
                lines = x.code.splitlines(keepends=True)
                x.edit("".join(line for line in lines if not line.lstrip().startswith(starts)))
        if unread:
            _edit_calls(kept, struct.name, _leaving_out(unread))


def _drop_unread_parameters(function: Declaration, kept: list[Declaration]) -> None:
    head, _, rest = function.code.partition(f" {function.name}(")
    if not re.fullmatch(r"(?:template.*\n)?(?:fn|DEVICE .*)", head):
        return
    parameters, end = _arguments(rest, 0)
    names = [re.findall(r"(\w+)(?::|\)?(?:\[.*)?$)", x.split(" = ")[0])[0] for x in parameters if x]
    read = words_of(rest[end:])
    unread = [place for place, name in enumerate(names) if name not in read]
    returned = re.match(r"[^{]*\{\s*return (\w+);", rest)
    is_identity = returned and [returned[1]] == names
    if not (unread or is_identity):
        return
    users = "".join(x.code for x in kept if function.name in x.words)
    if re.findall(r"DEVICE [^(]* (\w+)\(", users).count(function.name) > 1:
        return
    if is_identity:
        _edit_calls([x for x in kept if x is not function], function.name, _as_operand)
    else:
        _edit_calls(kept, function.name, _leaving_out(unread))


def _leaving_out(places: Collection[int]) -> Callable[[str, list[str]], str]:
    return lambda head, arguments: (
        f"{head}{','.join(x for i, x in enumerate(arguments) if i not in places).lstrip()})"
    )


def _as_operand(_: str, arguments: list[str]) -> str:
    """Only an operator leaves spaces outside all brackets."""
    has_operator = _arguments(arguments[0].replace(" ", ",") + ")", 0)[0][1:]
    return f"({arguments[0]})" if has_operator else arguments[0]


def _edit_calls(kept: list[Declaration], name: str, call: Callable[[str, list[str]], str]) -> None:
    """Writes each call of `name`, and its own signature, anew from the head and the arguments."""
    for user in (x for x in kept if name in x.words):
        start = len(user.code)
        while (start := user.code.rfind(name, 0, start)) > 0:
            code = user.code
            head = re.match(r"[^\w.](\w+)(?:<[^(]*>)?\(", code[start - 1 :])
            if head and head[1] == name:
                arguments, end = _arguments(code, start - 1 + head.end())
                user.edit(code[:start] + call(head[0][1:], arguments) + code[end:])


def _arguments(code: str, start: int) -> tuple[list[str], int]:
    """Those from `start` on, and where their closing bracket ends."""
    arguments, depth = [], 0
    for mark in _BRACKET.finditer(code, start):
        depth += bool(mark["open"]) - len(mark["close"] or "")
        if depth < 0 or (depth == 0 and mark[0] == ","):
            arguments.append(code[start : mark.start()])
            start = mark.end()
        if depth < 0:
            break
    return arguments, start
