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
_ENDS: dict[str, Formula] = dict(b="batch", h="heads", q_idx=_QUERIES_END, kv_idx="kv_len")
_COUNTED = {"b": "sequences", "h": "query heads", "q_idx": "query positions", "kv_idx": "keys"}


def table_checks(spec: Spec, arrays: Container[str]) -> Iterator[Condition]:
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
        is_shared = index in (Q_IDX, KV_IDX) and "b" not in direct.lookup.reads
        if is_shared and "cu_seqlens_kv" in arrays:
            # A function's q_idx stands among the keys.
            for total in ("q_len", "kv_len")[index is KV_IDX :]:
                yield not_by_token(name, size, total, 1)
        elif is_shared and "cu_seqlens_q" in arrays:
            condition, message = not_by_token(name, size, "q_len", 1)
            yield ["max", condition, ["==", size, "kv_len"]], message


def not_by_token(name: str, size: Formula, total: Formula, lines: Formula) -> Condition:
    differs = ["==", ["==", size, total], 0]
    return ["max", ["<=", ["min", "batch", size], 1], ["<=", 2, lines], differs], (
        f"{name} must not have an entry for each packed token, since indices restart in each "
        "sequence (give it a batch axis, or if all sequences share it, another length)"
    )


def _covers(spec: Spec, direct: DirectIndex, size: str) -> Iterator[Formula]:
    """Each follows one line of pairs, such as the diagonal, for as long as it reads the table."""
    index, is_count = direct.index, direct.index in (BATCH, HEAD)
    shown = possibly(
        direct.matters, lambda x: x.op == "lookup" and (is_count or x.value == direct.table)
    )
    # Values that only the device sees may hide the last positions, and so excuse a short table.
    shown = ~possibly(~shown, lambda node: node.op == "lookup")
    if not (is_count or {"mask", "bias", *LENGTH_ARRAYS}.isdisjoint(spec.takes)):
        return
    if index is not Q_IDX and shown.reads.isdisjoint({"q_idx", "kv_idx"} - {index.value}):
        yield ["<=", ["min", _ENDS[index.value], _run(shown, {index: 0})], size]
        return
    if index is Q_IDX and (run := _run(shown, {index: 0})):
        yield ["<=", ["min", _QUERIES_END, run], ["max", size, _FIRST_QUERY]]
    # The diagonal, or else a line beside it.
    for starts in ({Q_IDX: q, KV_IDX: kv} for q, kv in ((0, 0), (0, 1), (1, 0))):
        if run := _run(shown, {index: 0} | starts):
            end = ["min", *(_less(_ENDS[x.value], start) for x, start in starts.items())]
            first = _less(_FIRST_QUERY, starts[Q_IDX])
            if is_count:
                yield ["max", ["<=", end, first], ["<=", ["min", _ENDS[index.value], run], size]]
            else:
                yield ["<=", [*end, run], ["max", _less(size, starts[index]), first]]
            return


def _less(size: Formula, amount: int) -> Formula:
    return ["-", size, amount] if amount else size


def _run(shown: Node, starts: dict[Node, int]) -> int:
    """For how many steps `shown` holds as these variables rise together, with the others at 0.

    It tries every small count, and beyond those the powers of two and the constants in `shown`.
    """
    marks = [abs(x.value) for x in walk(shown) if x.op == "const" and x.type == "int"]
    far = np.add.outer([*marks, *2 ** np.arange(31)], [-2, -1, 0, 1]).clip(0, 2**30)
    steps = np.array(sorted({*range(256), *far.flat}))
    values = dict.fromkeys(_ENDS, np.zeros(1, int)) | {x.value: steps + starts[x] for x in starts}
    # A batch entry or a head counts only if the whole line reads it.
    counted = {x.value: steps[:, None] for x in starts if x in (BATCH, HEAD)}
    holds = np.atleast_2d(evaluate(shown, values | counted, {})).all(axis=len(counted))
    return int(np.max(steps + 1, initial=0, where=np.logical_and.accumulate(holds)))
