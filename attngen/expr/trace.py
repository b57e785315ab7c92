"""Turn a user's Python function into an expression by calling it on symbols."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from attngen.base import checks
from attngen.base.errors import Error, InputError
from attngen.expr.evaluate import evaluate
from attngen.expr.lists import check_lists
from attngen.expr.node import (
    BATCH,
    HEAD,
    INT_MAX,
    INT_MIN,
    KV_IDX,
    Q_IDX,
    SCORE,
    Node,
    Type,
    make,
    values_only,
    walk,
)
from attngen.expr.symbols import OFFERED, TABLE_FIX, Symbol, TableSymbol, cast, node_of

MAX_NODES, MAX_DEPTH = 4000, 200
# With the parts that only give slopes, which the function's author does not see.
MAX_STEPS = 8 * MAX_NODES
PARAMETERS = {
    "mask_mod": (BATCH, HEAD, Q_IDX, KV_IDX),
    "score_mod": (SCORE, BATCH, HEAD, Q_IDX, KV_IDX),
}
RESULT_TYPES: dict[str, Type] = {"mask_mod": "bool", "score_mod": "float"}

# For each table, the type of its elements and its rank.
TableTypes = Mapping[str, tuple[Type, int]]


@dataclass(frozen=True)
class Traced:
    """A mask or score function with its expression. Two are equal if they compute alike."""

    role: str
    node: Node
    function: Callable[..., Any] | None = field(default=None, compare=False)
    """None if the expression was read from JSON or unpickled."""

    @property
    def tables(self) -> list[str]:
        return sorted({node.value for node in walk(self.node) if node.op == "lookup"})

    def __call__(self, *args: Any, **tables: Any) -> Any:
        if self.function is not None:
            return call_with_tables(self.function, args, tables)
        names = (parameter.value for parameter in PARAMETERS[self.role])
        arguments = dict(zip(names, args, strict=True))
        return evaluate(self.node, arguments, tables)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the expression travels: another process may lack the function, or what it reads."""
        place = {node: index for index, node in enumerate(walk(self.node))}
        steps = [(n.op, n.type, [place[arg] for arg in n.args], n.value) for n in place]
        return _unpickled, (self.role, steps)

    def __copy__(self) -> "Traced":
        return self

    def __deepcopy__(self, memo: object) -> "Traced":
        return self

    def __repr__(self) -> str:
        return f"<{self.role} {getattr(self.function, '__name__', 'expression')}>"


def _unpickled(role: str, steps: list[tuple[str, Type, list[int], Any]]) -> Traced:
    """From a flat list, since pickle would recurse too deep into a tree."""
    nodes: list[Node] = []
    for op, kind, places, value in steps:
        nodes.append(make(op, kind, tuple(nodes[place] for place in places), value))
    return Traced(role, nodes[-1])


def trace(role: str, function: object, tables: TableTypes) -> Traced:
    """Trace `function` as the `role` of a spec that declares `tables`."""
    if isinstance(function, Traced) and function.role == role:
        return _validated(function, tables)
    if not callable(function):
        raise InputError(f"{role} must be a function; found {checks.shown(function)}.")
    symbols = tuple(map(Symbol, PARAMETERS[role]))
    _check_signature(role, function, tables)
    lookups = {name: TableSymbol(name, *entry)[()] for name, entry in tables.items()}
    try:
        node = node_of(call_with_tables(function, symbols, lookups))
    except Error as error:
        raise InputError(f"{role}: {error}") from error
    except Exception as error:
        raise InputError(
            f"{role} raised {type(error).__name__}: {error}. It is called once, on symbols, "
            f"which support {OFFERED}. If it indexes a captured tensor: {TABLE_FIX}"
        ) from error
    if role == "score_mod" and node.type == "int":
        node = cast(node, "float")
    return _validated(Traced(role, node, function), tables)


def call_with_tables(function: Callable[..., Any], args: Any, tables: Mapping[str, Any]) -> Any:
    """Call `function`, passing those of `tables` that its keyword-only parameters name."""
    wanted = {p.name for p in keyword_parameters(function)}
    return function(*args, **{name: table for name, table in tables.items() if name in wanted})


def keyword_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(function, Traced):
        return [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in function.tables]
    parameters = inspect.signature(function).parameters.values()
    bound = function.keywords if isinstance(function, partial) else {}
    return [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in bound]


def _check_signature(role: str, function: Callable[..., Any], tables: TableTypes) -> None:
    names = [parameter.value for parameter in PARAMETERS[role]]
    try:
        keywords = keyword_parameters(function)
        inspect.signature(function).bind(*names, **{p.name: None for p in keywords})
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{role} must take ({', '.join(names)}), then any tables after a `*`: {error}."
        ) from error
    spare = tables.keys() - {p.name for p in keywords}
    for parameter in keywords:
        # A default must not cover up a misspelt name.
        needed = parameter.default is parameter.empty or (
            parameter.default is None and checks.nearest(parameter.name, spare)
        )
        if needed and parameter.name not in tables:
            _missing_table(role, parameter.name, tables)


def _missing_table(role: str, name: str, tables: TableTypes) -> NoReturn:
    raise InputError(
        f"{role} takes the table {name!r}, which `inputs` lacks. Add it to `inputs`."
        + checks.nearest(name, tables)
    )


def _validated(traced: Traced, tables: TableTypes) -> Traced:
    role, root = traced.role, traced.node
    if root.type != RESULT_TYPES[role]:
        fix = "Compare it, as in `x != 0`." if role == "mask_mod" else "Pass masks as mask_mod."
        raise InputError(f"{role} must give a {RESULT_TYPES[role]}; it gives {root.type}. {fix}")
    nodes, computed = list(walk(root)), values_only(root)
    count = len(nodes if computed is root or len(nodes) > MAX_STEPS else list(walk(computed)))
    if count > MAX_NODES or computed.depth > MAX_DEPTH:
        raise InputError(
            f"{role} has {count} operations nested {computed.depth} deep; the limits are "
            f"{MAX_NODES} and {MAX_DEPTH}. Move its data into a table."
        )
    for node in nodes:
        if node.op == "const" and node.type == "int" and not INT_MIN <= node.value <= INT_MAX:
            raise InputError(f"{role} holds the integer {node.value}, which exceeds 32 bits.")
        if node.op == "lookup" and node.value not in tables:
            _missing_table(role, node.value, tables)
        if node.op == "lookup" and tables[node.value] != (node.type, len(node.args)):
            raise InputError(
                f"{role} reads {node.value!r} as {node.type} of rank {len(node.args)}, "
                "which is not what `inputs` declares."
            )
    check_lists(role, root)
    return traced
