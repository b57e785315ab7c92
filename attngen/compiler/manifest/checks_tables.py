"""Checks that a call's tables cover its pairs: what calls/coverage.py can tell from shapes."""

from collections.abc import Container, Iterator

import numpy as np

from attngen.expr.evaluate import evaluate
from attngen.expr.lookups import DirectIndex, possibly
from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX, Node, walk
from attngen.program.formula import Formula
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import LENGTH_ARRAYS, user_table_name
from attngen.spec.pairs import claimed_counts, direct_indices_of

Condition = tuple[Formula, str]
NO_PAIRS: Formula = ["==", ["min", "batch", "heads", "q_len", "kv_len"], 0]
_FIRST_QUERY: Formula = ["if", "align_end", ["-", "kv_len", "q_len"], ["max", "q_shift", 0]]
_QUERIES_END: Formula = ["if", "align_end", "kv_len", ["-", ["+", "q_shift", "q_len"], 0]]
_DIAGONAL_END: Formula = ["min", "kv_len", _QUERIES_END]
_ENDS = {"b": "batch", "h": "heads", "q_idx": _QUERIES_END, "kv_idx": "kv_len"}
_COUNTED = {"b": "sequences", "h": "query heads", "q_idx": "query positions", "kv_idx": "keys"}


def coverage_checks(spec: Spec, arrays: Container[str]) -> Iterator[Condition]:
    for role, function in traced_functions(spec).items():
        for name, count in claimed_counts(function.node).items():
            if name != "q_idx" or "q_offset" not in arrays:
                message = f"there must be at most the {count} {_COUNTED[name]} that {role} is for"
                yield ["max", NO_PAIRS, ["<=", _ENDS[name], count]], message
    for direct in direct_indices_of(spec):
        name, index = user_table_name(direct.table), direct.index
        if name not in arrays:
            continue
        size, what = f"{name}_size{direct.axis}", f"axis {direct.axis} of {name} must have"
        if index.op == "among":
            count = index.args[1].value
            yield ["max", NO_PAIRS, ["<=", count, size]], f"{what} {count} entries"
        elif rules := list(_covers(spec, direct, size)):
            message = f"{what} an entry for each of the {_COUNTED[index.value]}"
            yield ["max", NO_PAIRS, ["min", 1, *rules]], message
        if (
            index in (Q_IDX, KV_IDX)
            and "b" not in direct.lookup.reads
            and "cu_seqlens_kv" in arrays
        ):
            # A function's q_idx stands among the keys.
            for total in ("q_len", "kv_len")[index is KV_IDX :]:
                yield not_by_token(name, size, total, 1)


def not_by_token(name: str, size: Formula, total: str, lines: Formula) -> Condition:
    return (
        [
            "max",
            ["<=", ["min", "batch", size], 1],
            ["<=", 2, lines],
            ["==", ["==", size, total], 0],
        ],
        f"{name} must not have an entry for each packed token, since indices restart in each "
        "sequence (give it a batch axis, or if all sequences share it, another length)",
    )


def _covers(spec: Spec, direct: DirectIndex, size: str) -> Iterator[Formula]:
    """Each follows one line of pairs, such as the diagonal, for as long as it reads the table."""
    index = direct.index
    is_count = index in (BATCH, HEAD)
    shown = possibly(
        direct.matters, lambda x: x.op == "lookup" and (is_count or x.value == direct.table)
    )
    if is_count:
        end = ["min", _ENDS[index.value], _run(shown, index, Q_IDX, KV_IDX)]
        is_banded = not shown.reads.isdisjoint(("q_idx", "kv_idx"))
        yield ["max", ["<=", end, size], ["<=", _DIAGONAL_END, _FIRST_QUERY] if is_banded else 0]
    elif {"mask", "bias", *LENGTH_ARRAYS}.isdisjoint(spec.takes):
        # Values that only the device sees may hide the last positions, and then excuse a table.
        shown = ~possibly(~shown, lambda node: node.op == "lookup")
        if index is KV_IDX and "q_idx" not in shown.reads:
            yield ["<=", ["min", "kv_len", _run(shown, index)], size]
            return
        lines = [(_DIAGONAL_END, _run(shown, Q_IDX, KV_IDX))]
        lines += [(_QUERIES_END, _run(shown, Q_IDX))] if index is Q_IDX else []
        yield from (["<=", ["min", *line], ["max", size, _FIRST_QUERY]] for line in lines)


def _run(shown: Node, *moving: Node) -> int:
    """How far from 0 `shown` holds as these variables rise together, with the others at 0.

    It tries every small number, and beyond those the powers of two and the constants in `shown`.
    """
    marks = [abs(x.value) for x in walk(shown) if x.op == "const" and x.type == "int"]
    far = np.add.outer([*marks, *2 ** np.arange(31)], [-1, 0, 1]).clip(0, 2**30)
    places = np.array(sorted({*range(256), *far.flat}))
    values = dict.fromkeys(_ENDS, np.zeros(1, int)) | {x.value: places for x in moving}
    # A batch entry or a head counts only if the whole diagonal reads it.
    values |= {x.value: places[:, None] for x in moving if x in (BATCH, HEAD)}
    holds = np.atleast_2d(evaluate(shown, values, {})).all(int(moving[0] in (BATCH, HEAD)))
    return int(np.max(places + 1, initial=0, where=np.logical_and.accumulate(holds)))
