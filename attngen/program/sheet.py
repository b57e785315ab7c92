"""Formulas that build on each other: evaluated once, or compiled to be evaluated often."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from attngen.program.formula import Formula, evaluate, names_in

# A call of `min` or `max` takes several times as long as a comparison.
_SPELLINGS = {
    "-": "{0} - {1} if {0} > {1} else 0",
    "ceil_div": "-(-{0} // {1})",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "if": "{1} if {0} else {2}",
}
_NEUTRAL = {"+": 0, "*": 1, "min": None, "max": None}
_TWICE = ("-", "min", "max")


@dataclass
class Sheet:
    """A result is a formula, or tuples and dicts of them."""

    definitions: dict[str, Formula] = field(default_factory=dict)
    """In order."""
    guards: list[Formula] = field(default_factory=list)
    """In one that is compiled, a function may stand for an operation."""

    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, formula in self.definitions.items():
            values[name] = evaluate(formula, values)
        return values

    def compiled(
        self, inputs: tuple[Any, ...], result: Any, fixed: Mapping[str, int]
    ) -> Callable[[Any], Any]:
        """A function from `inputs`, which are tuples of names, to `result`.

        It gives None if they have another form or a guard fails, and False if one that is `fixed`
        has another value. What does not depend on the others is worked out now.
        """
        # The number or the variable that holds each name, and each piece of code so far.
        known: dict[str, Any] = {x: f"v{n}" for n, x in enumerate(x for p in inputs for x in p)}
        lines: list[str] = []
        scope: dict[str, Any] = {}

        def named(code: Any) -> Any:
            if not isinstance(code, str) or code.isidentifier():
                return code
            if code not in known:
                known[code] = f"v{len(known)}"
                lines.append(f"{known[code]} = {code}")
            return known[code]

        def step(op: Any, *operands: Any) -> Any:
            if callable(op):
                scope[name := f"f{len(scope)}"] = op
                return f"{name}({', '.join(map(str, operands))})"
            if not any(isinstance(x, str) for x in operands):
                return evaluate([op, *operands], {})
            if op == "if" and (not isinstance(operands[0], str) or operands[1] == operands[2]):
                return operands[1 if operands[0] else 2]
            if op in _NEUTRAL and (len(operands) != 2 or _NEUTRAL[op] in operands):
                terms = sorted(operands, key=lambda x: isinstance(x, str))
                return reduce(partial(step, op), [x for x in terms if x != _NEUTRAL[op]])
            spelling = _SPELLINGS.get(op, f"{{0}} {op} {{1}}")
            return f"({spelling.format(*map(named, operands) if op in _TWICE else operands)})"

        def value(formula: Formula) -> Any:
            if isinstance(formula, list):
                return step(formula[0], *map(value, formula[1:]))
            return known[formula] if isinstance(formula, str) else formula

        def text(item: Any) -> str:
            if isinstance(item, tuple):
                return f"({''.join(f'{text(x)}, ' for x in item)})"
            if isinstance(item, dict):
                return f"{{{', '.join(f'{key!r}: {text(x)}' for key, x in item.items())}}}"
            return str(value(item))

        lines += [f"try: {text(inputs)} = inputs", "except ValueError: return None"]
        lines.append(f"if {text(tuple(fixed))} != {tuple(fixed.values())}: return False")
        known |= fixed
        waiting = list(self.guards)
        for name, formula in [("", 0), *self.definitions.items()]:
            known[name] = named(value(formula))
            # A guard goes before the formulas that could divide by what it rules out.
            while waiting and all(x in known for x in names_in(waiting[0])):
                if isinstance(holds := value(waiting.pop(0)), str) or not holds:
                    lines.append(f"if not {holds}: return None")
        assert not waiting, "a guard reads a name that has no definition"
        returned = text(result)
        exec("\n ".join(["def function(inputs):", *lines, f"return {returned}"]), scope)
        return scope["function"]  # type: ignore[no-any-return]


def result_of(result: Any, values: dict[str, Any]) -> Any:
    if isinstance(result, tuple):
        return tuple([result_of(item, values) for item in result])
    if isinstance(result, dict):
        return {key: result_of(item, values) for key, item in result.items()}
    return evaluate(result, values)
