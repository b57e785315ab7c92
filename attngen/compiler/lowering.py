"""From a Spec to two expressions: which pairs are visible, and what their score is.

Causal, window, lengths, the mask array and the user's function all become the one mask.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import product

from attngen.compiler.key_marks import for_bounds, function_marks, is_listed, is_marked, marks_of
from attngen.expr.bounds import TileBounds, tile_bounds
from attngen.expr.node import (
    BATCH,
    HEAD,
    KV_IDX,
    Q_IDX,
    SCORE,
    Node,
    apply,
    chain,
    clamp,
    const,
    minimum,
    rewrite,
    var,
    walk,
    where,
    without_claims,
)
from attngen.expr.ranges import ANY_INT, Range, integer_ranges
from attngen.expr.solve import solve_for_key
from attngen.expr.table_bounds import Cell, is_large, table_bounds
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import MAX_LENGTH, OPERANDS, Operand, user_table_name
from attngen.spec.pairs import ROW_OFFSET, VALID_KEYS, band, direct_indices_of, reach_of

DOT, SCALE = var("dot", "float"), var("scale", "float")

# Fields that every family's plan or shared code takes at any value, or refuses with a reason.
_PLANNED = {
    "head_dim",
    "v_head_dim",
    "dtype",
    "layout",
    "q_heads_per_kv",
    "scale",
    "inputs",
    "bias_dtype",
    "takes",
}
_PAIR_AXES = (("q", 2, Q_IDX - ROW_OFFSET), ("kv", 3, KV_IDX))
_RANGES: dict[str, Range] = {
    "b": (0, 2**31 - 1),
    "h": (0, 2**31 - 1),
    "q_idx": (-(2**28), 2**29 - 1),
    "kv_idx": (0, 2**28 - 1),
    "valid_keys": (0, MAX_LENGTH),
}


@dataclass(frozen=True)
class Lowered:
    mask: Node
    score: Node | None
    """In terms of DOT. None for the plain `dot * scale`, which kernels fold into the exponent."""
    bounds: TileBounds
    tables: dict[str, Operand]
    only_marked: frozenset[str]
    """The tables that the mask knows by their marks alone."""
    features: frozenset[str]
    """What a family has to accept."""
    reach: int | None
    """How far past its own position a query may see. None if there is no limit."""
    score_hides: bool
    """Whether a score may be made minus infinity, which hides its key as the mask does."""
    has_gaps: bool
    """Whether the keys that a sequence sees may be other than one unbroken run."""
    cell: Cell
    """The rows and keys of the blocks by which the mask reads its tables. 0 is any number."""


@lru_cache(maxsize=256)
def lower(spec: Spec, *, gathers: bool = False) -> Lowered:
    """A kernel that `gathers` visits only the keys in `key_blocks`, so its mask leaves them out."""
    tables = _tables(spec)
    mask = solve_for_key(_mask(spec, tables), _RANGES)
    if spec.block_size and not gathers:
        mask &= is_marked(spec, spec.block_size)
    score = _score(spec, tables)
    features = features_of(spec)
    read = {node.value for node in walk(mask, score or mask) if node.op == "load"}
    marked = frozenset(name for marks in marks_of(spec) for name in marks.tables) - read
    unread = {user_table_name(name) for name in spec.inputs} - read - marked
    bound = {name: table for name, table in tables.items() if name not in unread}
    hides = score is not None and any(map(_may_be_minus_infinity, walk(score)))
    gaps = hides or not features.isdisjoint(("mask", "mask_mod", "key_blocks"))
    bounds = tile_bounds(mask, VALID_KEYS)
    cell = (0, 0)
    if bounds.opaque and any((seen := table_bounds(for_bounds(mask), lambda term: False)).cell):
        bounds, cell = replace(bounds, anywhere=seen.somewhere), seen.cell
    if spec.block_size:
        rows, keys = map(math.gcd, spec.block_size, cell)
        cell = (rows, keys) if is_large((rows, keys)) else (0, 0)
    return Lowered(mask, score, bounds, bound, marked, features, reach_of(spec), hides, gaps, cell)


def bias_of(spec: Spec) -> Node:
    """A pair's entry, as the lowered score reads it."""
    return _broadcast(lower(spec).tables["bias"])


def hasty_score(spec: Spec) -> Node:
    """With a bias. It may be NaN where the bias hides a key that is not finite."""
    score = _score(spec, lower(spec).tables, hasty=True)
    assert score is not None
    return score


def overrun(spec: Spec) -> Node:
    """The pairs that need an entry past the end of a table, which only their lengths can show."""
    tables, parts = lower(spec).tables, []
    for direct in direct_indices_of(spec):
        table = tables.get(user_table_name(direct.table))
        if table and direct.index in (Q_IDX, KV_IDX):
            size = var(table.size(direct.axis))
            leaves = (size > 1) & _inline(spec, direct.leaves(size), tables, SCORE)
            parts.append(leaves & _broadcast(tables["mask"]) if "mask" in tables else leaves)
    for name, (side, axis, index) in product(("mask", "bias"), _PAIR_AXES):
        if name in tables and f"cu_seqlens_{side}" in spec.takes:
            size = var(tables[name].size(axis))
            parts.append((size > 1) & (index >= size))
    return chain("or", parts)


def _may_be_minus_infinity(node: Node) -> bool:
    if node.op == "const":
        return bool(node.value == -math.inf)
    return node.op == "load" and node.type == "float" and "kv_idx" in node.reads


def features_of(spec: Spec) -> frozenset[str]:
    """Any field that is set counts, so no family can overlook a new one."""
    named = {f.name for f in fields(spec) if getattr(spec, f.name) != f.default}
    return frozenset(named - _PLANNED | set(spec.takes))


def _tables(spec: Spec) -> dict[str, Operand]:
    takes = {*spec.takes, *("sinks",) * spec.sinks, *("seed",) * bool(spec.dropout)}
    ours = [x for x in OPERANDS.values() if x.keyword in takes]
    users = [
        Operand(user_table_name(name), x.dtype, ("",) * x.rank) for name, x in spec.inputs.items()
    ]
    # The large ones come first: when bindings run out, the last ones are copied into one.
    tables = sorted((x for x in ours if x.strided), key=lambda x: (-x.rank, x.dtype != "float32"))
    tables += sorted(users, key=lambda x: -x.rank) + [x for x in ours if not x.strided]
    named = {table.name: table for table in tables}
    return named | (
        {"bias": replace(named["bias"], dtype=spec.bias_dtype)} if spec.bias_dtype else {}
    )


def _mask(spec: Spec, tables: dict[str, Operand]) -> Node:
    parts = [band(spec)]
    if "mask_mod" in (functions := traced_functions(spec)):
        parts.append(_inline(spec, functions["mask_mod"].node, tables, SCORE))
    if "mask" in spec.takes:
        parts.append(_broadcast(tables["mask"]))
    return chain("and", [*parts, KV_IDX < VALID_KEYS])


def _score(spec: Spec, tables: dict[str, Operand], *, hasty: bool = False) -> Node | None:
    score = plain = DOT * SCALE
    if spec.softcap is not None:
        score = apply("tanh", DOT * (SCALE * (1 / spec.softcap))) * spec.softcap
    bias = _broadcast(tables["bias"]) if "bias" in spec.takes else None
    if bias is not None:
        score = score + bias
    if "score_mod" in (functions := traced_functions(spec)):
        score = _inline(spec, functions["score_mod"].node, tables, score)
    if bias is not None and (spec.score_mod or not hasty):
        # Whatever the key holds, and whatever the function makes of it.
        score = where(bias < -3.4028234663852886e38, -math.inf, score)
    return None if score is plain else score


def _inline(spec: Spec, function: Node, tables: dict[str, Operand], score: Node) -> Node:
    def rule(node: Node) -> Node:
        if node is SCORE:
            return score
        if node.op == "lookup":
            table = tables[user_table_name(node.value)]
            sizes = (var(table.size(axis)) for axis in range(table.rank))
            return _element(table, list(map(_guarded, node.args, sizes)))
        if node.op == "div" and "dot" in node.args[0].reads and "dot" not in node.args[1].reads:
            # One reciprocal outside the loop, where a division would cost ten instructions a score.
            divisor = node.args[1]
            known = divisor.op == "const" and divisor.value != 0
            return node.args[0] * (
                const(1 / divisor.value) if known else apply("div", 1.0, divisor)
            )
        return node

    function = without_claims(function)
    if marks := function_marks(spec):
        # First, while their operands still name their tables.
        function = rewrite(function, lambda x: is_listed(marks, x) if x.op == "listed" else x)
    return rewrite(function, rule)


def _guarded(index: Node, size: Node) -> Node:
    """Negative indices count from the end, and whatever is still outside is clamped."""
    if index.depth == 1 and integer_ranges(index, _RANGES).get(index, ANY_INT)[0] >= 0:
        return minimum(index, size - 1)
    return clamp(where(index < 0, index + size, index), 0, size - 1)


def _broadcast(table: Operand) -> Node:
    """An axis of size 1 broadcasts, since every index is clamped to it."""
    indices = (BATCH, HEAD, Q_IDX - ROW_OFFSET, KV_IDX)
    return _element(table, [minimum(i, var(table.size(a)) - 1) for a, i in enumerate(indices)])


def _element(table: Operand, indices: list[Node]) -> Node:
    offsets = [index * var(table.stride(axis)) for axis, index in enumerate(indices)]
    # Terms that change least are summed first, so that their sum can leave the inner loop.
    offsets.sort(key=lambda offset: ("kv_idx" in offset.reads, "q_idx" in offset.reads))
    return table.load(chain("add", offsets))
