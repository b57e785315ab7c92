"""Expressions as JSON: a list of steps, each naming earlier steps by position.

`kv_idx <= q_idx` is `[["var", "kv_idx"], ["var", "q_idx"], ["le", 0, 1]]`. A flat list keeps shared
parts shared, and needs no recursion to read.
"""

import math
from typing import Any

from attngen.base import checks
from attngen.base.errors import InputError
from attngen.expr.lists import MOST_KEYS
from attngen.expr.node import INT_MAX, INT_MIN, SIGNATURES, Node, apply, const, make, walk
from attngen.expr.trace import MAX_STEPS, PARAMETERS, TableTypes, Traced

_NON_FINITE = ("inf", "-inf", "nan")
_LEAVES = ("bool", "int", "float", "var", "lookup")
_MOST_OPERANDS = 4


def encode(root: Node) -> list[list[Any]]:
    position = {node: index for index, node in enumerate(walk(root))}
    steps = []
    for node in position:
        value = node.value
        if isinstance(value, float) and not math.isfinite(value):
            value = repr(value)
        # The type is spelt out, since other JSON writers turn 2.0 into 2.
        op = node.type if node.op == "const" else node.op
        steps.append([op, *([] if value is None else [value]), *map(position.get, node.args)])
    return steps


def decode(role: str, steps: object, tables: TableTypes) -> Traced:
    if not isinstance(steps, list) or not 0 < len(steps) <= MAX_STEPS:
        raise InputError(f"{role} must be a list of 1 to {MAX_STEPS} steps.")
    nodes: list[Node] = []
    for step in steps:
        try:
            node = _decode_step(role, step, nodes, tables)
            # Constants fold, so a few dozen squarings would otherwise fill the memory.
            if node.op == "const" and node.type == "int":
                checks.integer("the constant", node.value, INT_MIN, INT_MAX)
            nodes.append(node)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise InputError(
                f"{role}: step {len(nodes)}, {checks.shown(step)}, is not valid: {error}"
            ) from error
    return Traced(role, nodes[-1])


def _decode_step(role: str, step: Any, earlier: list[Node], tables: TableTypes) -> Node:
    def operands(positions: list[Any]) -> tuple[Node, ...]:
        if len(positions) > _MOST_OPERANDS:
            raise TypeError(f"no step has over {_MOST_OPERANDS} operands")
        return tuple(
            earlier[checks.integer("an operand", p, 0, len(earlier) - 1)] for p in positions
        )

    match step:
        case ["bool", value]:
            return const(checks.boolean("the constant", value))
        case ["int", value]:
            return const(checks.integer("the constant", value, INT_MIN, INT_MAX))
        case ["float", value]:
            if value not in _NON_FINITE and type(value) not in (int, float):
                raise TypeError(f"the constant must be a number, or one of {_NON_FINITE}")
            return const(float(value))
        case ["var", name]:
            variables = {node.value: node for node in PARAMETERS[role]}
            return variables[checks.one_of("the variable", name, variables)]
        case ["lookup", name, *positions]:
            if not isinstance(name, str) or name not in tables:
                raise TypeError(f"inputs declares no such table.{checks.nearest(name, tables)}")
            indices = operands(positions)
            if any(index.type != "int" for index in indices):
                raise TypeError("indices must be integers")
            return make("lookup", tables[name][0], indices, name)
        case ["listed", keys, first, count, key, *hint]:
            keys = checks.integer("the keys in a block", keys, 1, MOST_KEYS)
            return make("listed", "bool", operands([first, count, key, *hint]), keys)
        case [op, *_] if op in _LEAVES:
            raise TypeError(f"{op} takes one value")
        case [op, *positions]:
            return apply(
                checks.one_of("the operation", op, [*SIGNATURES, *_LEAVES]), *operands(positions)
            )
    raise TypeError("a step is a list that starts with its operation")
