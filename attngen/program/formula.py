"""The JSON formulas that give a manifest's sizes: a number, a name, or `[op, ...operands]`."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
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


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    if isinstance(formula, str):
        return values[formula]
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]](*[evaluate(operand, values) for operand in formula[1:]])
    return formula


def replaced(formula: Formula, pairs: list[tuple[Formula, Formula]]) -> Formula:
    """`formula` with the second of a pair wherever it has the first."""
    for old, new in pairs:
        if formula == old:
            return new
    if isinstance(formula, list):
        return [formula[0], *(replaced(operand, pairs) for operand in formula[1:])]
    return formula


def names_in(value: object) -> Iterator[str]:
    """Every string in a formula, or in any other JSON value, but for operations and keys."""
    if isinstance(value, str) and value not in _OPERATIONS:
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from names_in(item)


def as_text(formula: Formula, nested: bool = False) -> str:
    if not isinstance(formula, list):
        return str(formula)
    op, *operands = formula
    if op[0].isalpha():
        return f"{op}({', '.join(map(as_text, operands))})"
    text = f" {op} ".join(as_text(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text
