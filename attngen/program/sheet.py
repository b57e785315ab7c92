"""Formulas that build on each other: evaluated once, or compiled to be evaluated often."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from attngen.program.formula import Formula, evaluate

_SPELLINGS = {
    "-": "max({0} - {1}, 0)",
    "ceil_div": "(-(-{0} // {1}))",
    "min": "min({all})",
    "max": "max({all})",
    "if": "({1} if {0} else {2})",
}


@dataclass
class Sheet:
    """A result is a formula, or tuples and dicts of them."""

    definitions: dict[str, Formula] = field(default_factory=dict)
    """In order."""
    guards: list[Formula] = field(default_factory=list)

    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, formula in self.definitions.items():
            values[name] = evaluate(formula, values)
        return values

    def compiled(self, inputs: tuple[Any, ...], result: Any) -> Callable[[Any], Any]:
        """A function from `inputs`, which are tuples of names, to `result`.

        It gives None if they have another form, or if a guard fails. What does not depend on them
        is worked out now.
        """
        known: dict[str, Formula] = {}
        variables: dict[str, str] = {}

        def folded(formula: Formula) -> Formula:
            if not isinstance(formula, list):
                return known.get(formula, formula) if isinstance(formula, str) else formula
            operands = list(map(folded, formula[1:]))
            is_number = [not isinstance(x, str | list) for x in operands]
            if formula[0] == "if" and is_number[0]:
                return operands[1 if operands[0] else 2]
            return (
                evaluate([formula[0], *operands], {}) if all(is_number) else [formula[0], *operands]
            )

        def text(item: Any) -> str:
            if isinstance(item, tuple):
                return f"({''.join(f'{text(x)}, ' for x in item)})"
            if isinstance(item, dict):
                return f"{{{', '.join(f'{key!r}: {text(x)}' for key, x in item.items())}}}"
            if isinstance(item := folded(item), list):
                terms = list(map(text, item[1:]))
                spelling = _SPELLINGS.get(item[0])
                infix = f"({f' {item[0]} '.join(terms)})"
                return spelling.format(*terms, all=", ".join(terms)) if spelling else infix
            return (
                variables.setdefault(item, f"v{len(variables)}")
                if isinstance(item, str)
                else repr(item)
            )

        lines = [f"try: {text(inputs)} = inputs", "except ValueError: return None"]
        waiting = list(self.guards)
        for name, formula in [("", 0), *self.definitions.items()]:
            if isinstance(formula := folded(formula), list):
                lines.append(f"{text(name)} = {text(formula)}")
            else:
                known[name] = formula
            # A guard goes before the formulas that could divide by what it rules out.
            while waiting and all(x in known or x in variables for x in _names(waiting[0])):
                lines.append(f"if not {text(waiting.pop(0))}: return None")
        scope: dict[str, Any] = {}
        assert not waiting, "a guard reads a name that has no definition"
        exec("\n ".join(["def function(inputs):", *lines, f"return {text(result)}"]), scope)
        return scope["function"]  # type: ignore[no-any-return]


def result_of(result: Any, values: dict[str, Any]) -> Any:
    if isinstance(result, tuple):
        return tuple([result_of(item, values) for item in result])
    if isinstance(result, dict):
        return {key: result_of(item, values) for key, item in result.items()}
    return evaluate(result, values)


def _names(formula: Formula) -> list[str]:
    if isinstance(formula, list):
        return [name for operand in formula[1:] for name in _names(operand)]
    return [formula] if isinstance(formula, str) else []
