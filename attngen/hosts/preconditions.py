"""What docs/manifest.md lists under "Checks", as formulas.

A call that fails one runs without a fault, and gives wrong numbers. They are no `preconditions`,
since Python, which evaluates those too, sees more of a call and checks it more closely.
"""

from collections.abc import Iterator

import numpy as np

from attngen.expr.evaluate import evaluate
from attngen.expr.lookups import DirectIndex, possibly
from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX
from attngen.hosts.overflow import integers_fit
from attngen.program import Record
from attngen.program.formula import Formula
from attngen.spec import Spec, spec_from_record, traced_functions
from attngen.spec.operands import LENGTH_ARRAYS, user_table_name
from attngen.spec.pairs import claimed_counts, direct_indices_of, reach_of
from attngen.spec.rope import Rope, rotated_width

Condition = tuple[Formula, str]
_NO_PAIRS: Formula = ["==", ["min", "batch", "heads", "q_len", "kv_len"], 0]
_SIDES = ((0, "q"), (1, "kv"))
_END_OF_QUERIES: Formula = ["if", "align_end", "kv_len", ["-", ["+", "q_shift", "q_len"], 0]]
_EXTENTS: dict[str, Formula] = {
    "b": "batch",
    "h": "heads",
    "q_idx": _END_OF_QUERIES,
    "kv_idx": ["min", "kv_len", _END_OF_QUERIES],
}


def call_checks(manifest: Record) -> Iterator[Condition]:
    arrays = {array["name"]: array for array in manifest["arrays"]}
    yield from _table_conditions(arrays)
    if "spec" not in manifest:
        return
    spec = spec_from_record(manifest["spec"])
    if spec.rope and "rope_cos" in arrays:
        yield from _rope_conditions(spec, spec.rope, attends="align_end" in manifest["scalars"])
    yield from _function_conditions(spec)
    yield from _size_conditions(spec, arrays)


def _table_conditions(arrays: dict[str, Record]) -> Iterator[Condition]:
    if "page_table" in arrays:
        yield ["<=", 1, ["min", "pages", "page_size"]], "pages and page_size must be at least 1"
        yield (
            ["==", ["%", "kv_len", "page_size"], 0],
            "kv_len must be the width of page_table times page_size",
        )
    if "cu_seqlens_q" in arrays:
        yield ["<=", 1, "batch"], "batch must count at least one packed sequence"
    for name, array in arrays.items():
        shape = array["shape"]
        if name in ("mask", "bias"):
            yield (
                _broadcasts(shape, arrays),
                f"{name} must broadcast to [batch, heads, q_len, kv_len]",
            )
        elif name in ("q_positions", "kv_positions"):
            side = name.removesuffix("_positions")
            lines = _one_or(shape[0], 1 if f"cu_seqlens_{side}" in arrays else "batch")
            yield (
                ["min", lines, ["==", shape[1], f"{side}_len"]],
                f"{name} must have the shape [{side}_len], or [batch, {side}_len] if not packed",
            )
        elif name.startswith("in_") and shape:
            yield ["max", _NO_PAIRS, ["min", 1, *shape]], f"{name} must not be empty"


def _one_or(size: Formula, full: Formula) -> Formula:
    return ["max", ["==", size, 1], ["==", size, full]]


def _broadcasts(shape: list[Formula], arrays: dict[str, Record]) -> Formula:
    rules = [_one_or(shape[0], "batch"), _one_or(shape[1], "heads")]
    for size, side in zip(shape[2:], ("q", "kv"), strict=True):
        # Indices restart in each packed sequence, and only the device knows the longest.
        covers_some: Formula = ["<=", ["min", 1, f"{side}_len"], size]
        packed = f"cu_seqlens_{side}" in arrays
        rules.append(covers_some if packed else _one_or(size, f"{side}_len"))
    return ["min", *rules]


def _rope_conditions(spec: Spec, rope: Rope, *, attends: bool) -> Iterator[Condition]:
    pairs, rows = rotated_width(rope, spec.head_dim) // 2, "rope_cos_size0"
    widths = [["==", f"rope_{name}_size1", pairs] for name in ("cos", "sin")]
    yield (
        ["min", ["<=", 1, rows], ["==", "rope_sin_size0", rows], *widths],
        f"rope_cos and rope_sin must both have the shape [positions, {pairs}]",
    )
    if not attends:
        return
    # Where an array gives positions or lengths, only the device knows which rows are read.
    keys_vary = not {"kv_lens", "cu_seqlens_kv"}.isdisjoint(spec.takes)
    holds_keys: Formula = ["<=", "kv_len", rows]
    if rope.rotate == "qk" and not keys_vary and "kv_positions" not in spec.takes:
        yield ["max", _NO_PAIRS, holds_keys], "rope_cos and rope_sin must have kv_len rows or more"
    if {"q_positions", "q_lens", "q_offset", "cu_seqlens_q"}.isdisjoint(spec.takes):
        at_end: Formula = 1 if keys_vary else ["min", ["<=", "q_len", "kv_len"], holds_keys]
        shifted = ["min", ["<=", 0, "q_shift"], ["<=", ["+", "q_shift", "q_len"], rows]]
        yield (
            ["max", _NO_PAIRS, ["if", "align_end", at_end, shifted]],
            "rope_cos and rope_sin must have a row for the position of each query",
        )


def _function_conditions(spec: Spec) -> Iterator[Condition]:
    functions, takes_offsets = traced_functions(spec), "q_offset" in spec.takes
    lengths_vary = not {"q_lens", "kv_lens", "cu_seqlens_q"}.isdisjoint(spec.takes)
    is_placed = spec.causal or spec.window or takes_offsets
    if not is_placed and any("q_idx" in function.node.reads for function in functions.values()):
        yield (
            ["max", "offset_is_given", 0 if lengths_vary else ["==", "q_len", "kv_len"]],
            "a function reads q_idx and the lengths may differ, so q_offset must say where the "
            "queries stand: 0 at the first key, or at the end",
        )
    for role, function in functions.items():
        holds = integers_fit(function.node, lengths_vary=lengths_vary, takes_offsets=takes_offsets)
        if holds:
            yield (
                ["max", _NO_PAIRS, holds],
                f"the sizes must be smaller, or an integer in {role} could leave 32 bits "
                "(floats there would not)",
            )


def _size_conditions(spec: Spec, arrays: dict[str, Record]) -> Iterator[Condition]:
    for role, function in traced_functions(spec).items():
        if count := claimed_counts(function.node).get("h"):
            yield ["<=", "heads", count], f"heads must be at most the {count} that {role} is for"
    shared = [(name, 2 + axis, side) for name in ("mask", "bias") for axis, side in _SIDES]
    is_whole = set(LENGTH_ARRAYS).isdisjoint(spec.takes)
    for direct in direct_indices_of(spec):
        name, index = user_table_name(direct.table), direct.index
        if index in (Q_IDX, KV_IDX) and "b" not in direct.lookup.reads:
            shared.append((name, direct.axis, "kv"))
        needs = index.args[1].value if index.args else _EXTENTS[index.value]
        if index is KV_IDX and reach_of(spec) is None and "q_idx" not in direct.matters.reads:
            needs = "kv_len"
        if name in arrays and (index.args or _last_is_read(direct, is_whole)):
            yield (
                ["max", _NO_PAIRS, ["<=", needs, f"{name}_size{direct.axis}"]],
                f"axis {direct.axis} of {name} must have an entry for each index into it",
            )
    for name, axis, side in dict.fromkeys(shared):
        if name in arrays and f"cu_seqlens_{side}" in arrays:
            is_by_token = ["==", f"{name}_size{axis}", ["max", f"{side}_len", 2]]
            lines = f"{name}_size0" if name in ("mask", "bias") else 1
            yield (
                ["max", ["<=", "batch", 1], ["<=", 2, lines], ["==", is_by_token, 0]],
                f"{name} must not have an entry for each packed token, since indices restart in "
                "each sequence",
            )


def _last_is_read(direct: DirectIndex, is_whole: bool) -> bool:
    """Whether the function reads the entry of the last index, however large that is."""
    matters = possibly(direct.matters, lambda node: node.op == "lookup")
    sizes = np.add.outer(2 ** np.arange(28), [-1, 0, 1])
    is_read = np.all(evaluate(matters, dict.fromkeys(_EXTENTS, sizes), {}))
    return bool(is_read) and (is_whole or direct.index in (BATCH, HEAD))
