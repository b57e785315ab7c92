"""Print expressions as CUDA or WGSL."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from attngen.base.checks import FLOAT32_MAX
from attngen.expr.node import INT_MIN, Node, values_only, walk

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
# A float compared with itself is a test for NaN; this is what goes before `is_nan`.
_SELF_TESTS = {"ne": "", "eq": "!", "le": "!", "ge": "!"}
_CHAINS = ({"+", "-"}, {"*"}, {"&&"}, {"||"})
_LONGEST_INLINE = 72

# Operations whose built-ins differ from Python's, or fall short; templates define these functions.
_HELPERS = {
    ("floordiv", "int"): "floor_div",
    ("mod", "int"): "floor_mod",
    ("floordiv", "float"): "floor_div_float",
    ("mod", "float"): "floor_mod_float",
    ("pow", "int"): "int_power",
    ("pow", "float"): "float_power",
    ("min", "float"): "float_min",
    ("max", "float"): "float_max",
    ("shl", "int"): "shift_left",
    ("shr", "int"): "shift_right",
    ("sin", "float"): "precise_sin",
    ("cos", "float"): "precise_cos",
}
# The others have a file each, under their own names.
_HELPER_FILES = {"precise_sin": "sine", "precise_cos": "sine"}
_TARGET_HELPERS = {
    "cuda": _HELPERS,
    "wgsl": _HELPERS | {("tanh", "float"): "precise_tanh", ("erf", "float"): "error_function"},
}
TYPE_NAMES = {
    "cuda": {"bool": "bool", "int": "int", "float": "float"},
    "wgsl": {"bool": "bool", "int": "i32", "float": "f32"},
}


@dataclass(frozen=True)
class Code:
    """Statements, then one expression for each root."""

    lines: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def result(self) -> str:
        return self.results[0]


@dataclass(frozen=True)
class _Text:
    text: str
    operator: str | None = None
    """The outermost operator, if the text needs brackets to serve as an operand."""


class Printer:
    """Prints for one target, and remembers which helper functions its output calls."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.helpers: set[str] = set()

    def print(
        self, roots: Sequence[Node], names: Mapping[Node, str], *, fast_tanh: bool = False
    ) -> Code:
        """Code for `roots`. Nodes in `names` are at hand; other variables are parameters."""
        roots = list(map(values_only, roots))
        names = {values_only(node): name for node, name in names.items()}
        order = [x for x in walk(*roots, into=lambda x: x not in names) if x not in names]
        uses = Counter([*roots, *(arg for node in order for arg in node.args)])
        texts = {node: _Text(name) for node, name in names.items()}
        lines: list[str] = []
        for node in order:
            text = self._node(node, [texts[arg] for arg in node.args], fast_tanh)
            too_long = len(text.text) > _LONGEST_INLINE and node not in roots
            if node.args and (uses[node] > 1 or too_long):
                name = f"t{len(lines)}"
                lead = "let" if self.target == "wgsl" else f"const {TYPE_NAMES['cuda'][node.type]}"
                lines.append(f"{lead} {name} = {text.text};")
                text = _Text(name)
            texts[node] = text
        return Code(tuple(lines), _listed([texts[root] for root in roots]))

    def _node(self, node: Node, args: list[_Text], fast_tanh: bool) -> _Text:
        op, wgsl = node.op, self.target == "wgsl"
        if op == "const":
            return self._literal(node.value)
        if op == "var":
            return _Text(f"p.{node.value}")
        if op == "load":
            return _call(f"read_{node.value}", args if wgsl else [_Text("p"), *args])
        if wgsl and all(arg.op == "const" for arg in node.args):
            # WGSL evaluates constant expressions itself, and rejects those that overflow.
            args = [self._helper(f"runtime_{node.args[0].type}", args[:1]), *args[1:]]
        if (op, node.type) in _TARGET_HELPERS[self.target]:
            return self._helper(_TARGET_HELPERS[self.target][op, node.type], args)
        if op == "tanh" and fast_tanh:
            return self._helper("fast_tanh", args)
        if op == "div" and wgsl and "dot" not in node.reads:
            return self._helper("precise_divide", args)
        if wgsl and op in _SELF_TESTS and _is_one_float_twice(node.args):
            return _Text(_SELF_TESTS[op] + self._helper("is_nan", args[:1]).text)
        if op in _INFIX:
            return _infix(_LOGICAL[op] if node.args[0].type == "bool" else _INFIX[op], *args)
        if op in ("neg", "not"):
            sign = "-" if op == "neg" else "!" if node.type == "bool" else "~"
            return _Text(sign + _operand(args[0]), "sign" if op == "neg" else None)
        if op == "where":
            if wgsl:
                return _call("select", args[::-1])
            return _Text("{} ? {} : {}".format(*map(_operand, args)), "?")
        if op in ("to_int", "to_float"):
            return _call(TYPE_NAMES[self.target][node.type], args)
        if not wgsl and node.type == "float":
            return _call("fabsf" if op == "abs" else f"{op}f", args)
        return _call(op, args)

    def _helper(self, name: str, args: list[_Text]) -> _Text:
        self.helpers.add(_HELPER_FILES.get(name, name))
        return _call(name, args)

    def _literal(self, value: bool | int | float) -> _Text:
        if isinstance(value, bool):
            return _Text(str(value).lower())
        if value == INT_MIN and isinstance(value, int):
            return _Text("-2147483647 - 1", "sign")
        if isinstance(value, int):
            return _Text(str(value))
        # A finite constant stays finite, or a product of it with zero would be NaN.
        single = np.float32(
            np.clip(value, -FLOAT32_MAX, FLOAT32_MAX) if math.isfinite(value) else value
        )
        if not math.isfinite(single):
            bits = _Text(f"{int(single.view(np.uint32)):#010x}u")
            return self._helper("float_from_bits", [bits])
        # The shortest decimal of the largest float lies above it, and Tint rejects that.
        digits = repr(float(single)) if abs(single) > 3.4e38 else str(single)
        return _Text(digits + "f")


def _is_one_float_twice(args: Sequence[Node]) -> bool:
    return args[0] is args[1] and args[0].type == "float"


def _call(name: str, args: list[_Text]) -> _Text:
    return _Text(f"{name}({', '.join(_listed(args))})")


def _listed(items: list[_Text]) -> tuple[str, ...]:
    """WGSL would read `a < b, c > d` as a template list."""
    return tuple(f"({x.text})" if x.operator == "<" and len(items) > 1 else x.text for x in items)


def _operand(arg: _Text) -> str:
    return f"({arg.text})" if arg.operator or arg.text.startswith("-") else arg.text


def _infix(operator: str, left: _Text, right: _Text) -> _Text:
    # Other mixes keep their brackets: Tint insists on many, and readers are glad of the rest.
    continues = any({operator, left.operator} <= group for group in _CHAINS)
    text = f"{left.text if continues else _operand(left)} {operator} {_operand(right)}"
    return _Text(text, operator)
