"""The JSON formulas that give a manifest's sizes: a number, a name, or `[op, ...operands]`."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

Formula: TypeAlias = int | float | str | list[Any]

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "-": lambda a, b: max(a - b, 0),
    "*": lambda *factors: math.prod(factors),
    "//": operator.floordiv,
    "%": operator.mod,
    "<=": operator.le,
    "==": operator.eq,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "if": lambda condition, a, b: a if condition else b,
}
_INFIX = {op: op for op in ("+", "*", "//", "%", "<=", "==")}
_SPELLINGS = {
    "-": "max({0} - {1}, 0)",
    "ceil_div": "(-(-{0} // {1}))",
    "min": "min({all})",
    "max": "max({all})",
    "if": "({1} if {0} else {2})",
}


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    if isinstance(formula, str):
        return values[formula]
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]](*[evaluate(operand, values) for operand in formula[1:]])
    return formula


def as_python(formula: Formula) -> str:
    """An expression in `v`, the dict of values. Evaluating that is many times quicker."""
    if not isinstance(formula, list):
        return f"v[{formula!r}]" if isinstance(formula, str) else repr(formula)
    op, terms = formula[0], list(map(as_python, formula[1:]))
    if op in _SPELLINGS:
        return _SPELLINGS[op].format(*terms, all=", ".join(terms))
    return f"({f' {_INFIX[op]} '.join(terms)})"


def compiled(derived: Mapping[str, Formula], *results: Sequence[Formula]) -> Callable[[Any], Any]:
    """A function that adds `derived` to its dict of values, and returns a tuple for each result."""
    lines = [f"v[{name!r}] = {as_python(formula)}" for name, formula in derived.items()]
    tuples = ["(" + "".join(f"{as_python(x)}, " for x in formulas) + ")," for formulas in results]
    scope: dict[str, Any] = {}
    exec("\n ".join(["def function(v):", *lines, f"return ({''.join(tuples)})"]), scope)
    return scope["function"]  # type: ignore[no-any-return]


def replaced(formula: Formula, pairs: list[tuple[Formula, Formula]]) -> Formula:
    """`formula` with the second of a pair wherever it has the first."""
    for old, new in pairs:
        if formula == old:
            return new
    if isinstance(formula, list):
        return [formula[0], *(replaced(operand, pairs) for operand in formula[1:])]
    return formula


def as_text(formula: Formula, nested: bool = False) -> str:
    if not isinstance(formula, list):
        return str(formula)
    op, *operands = formula
    if op[0].isalpha():
        return f"{op}({', '.join(map(as_text, operands))})"
    text = f" {op} ".join(as_text(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text
