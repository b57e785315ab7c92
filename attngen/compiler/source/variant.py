"""The pieces of code that differ between variants, printed for one target.

Templates place them in functions that every family has, and that are trivial when a feature is off.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace

from attngen.base import dtypes
from attngen.compiler.families.base import Plan, gathers
from attngen.compiler.key_marks import Marks, function_marks, marks_of
from attngen.compiler.lowering import DOT, SCALE, Lowered, bias_of, hasty_score, lower, overrun
from attngen.compiler.manifest.parts import SMALL_PASS_THREADS
from attngen.compiler.manifest.reports import reported_faults
from attngen.compiler.passes import attention as passes
from attngen.compiler.passes.decode import FAN_IN, LONG_KEYS
from attngen.compiler.passes.summary import is_summarised, key_trees
from attngen.compiler.source.rope import rope_code
from attngen.compiler.source.summary import measured_code, summary_code
from attngen.expr import bounds
from attngen.expr.hoist import hoisted
from attngen.expr.node import (
    BATCH,
    HEAD,
    KV_IDX,
    Q_IDX,
    TRUE,
    ZERO,
    Node,
    apply,
    clamp,
    var,
    walk,
    where,
)
from attngen.expr.printer import TYPE_NAMES, Code, Printer
from attngen.expr.solve import is_limit
from attngen.spec import Spec, cache_type, converts_cache, is_packed, value_dim
from attngen.spec.operands import LENGTH_ARRAYS, MAX_LENGTH
from attngen.spec.pairs import ROW_OFFSET, VALID_KEYS

SEQUENCE = {BATCH: "tile.b", HEAD: "tile.h", VALID_KEYS: "tile.kv_len", ROW_OFFSET: "tile.q_offset"}
_TILE = SEQUENCE | {
    bounds.Q_FIRST: "tile.q_first",
    bounds.Q_LAST: "tile.q_last",
    bounds.KV_FIRST: "kv_first",
    bounds.KV_LAST: "kv_last",
}
_KV_LAST = "(kv_first + TILE_KV - 1)"


@dataclass(frozen=True)
class Terms:
    """A struct of values computed once for a row or a column. With no fields, it is the index."""

    fields: list[tuple[str, str]]
    code: Code


def variant_code(spec: Spec, plan: Plan, target: str) -> SimpleNamespace:
    lowered, printer = lower(spec, gathers=gathers(spec, plan)), Printer(target)
    score = lowered.score or DOT * SCALE
    names = _TILE | {DOT: "dot_product"}
    row = terms_of(printer, "row", Q_IDX, lowered, names)
    column = terms_of(printer, "column", KV_IDX, lowered, names)
    tile_bounds, summary = lowered.bounds, summary_code(spec, plan, printer, _TILE)
    return SimpleNamespace(
        **shared_code(spec, lowered, printer, marks_of(spec, gathers=gathers(spec, plan))),
        cache=cache_code(spec),
        v_in_k=spec.v_in_k,
        gathers=gathers(spec, plan),
        # The steps that find a sequence's q_len, kv_len and q_offset, and the keys that it sees.
        lengths=sequence_lengths(printer, spec, lowered),
        row=row,
        column=column,
        visible=printer.print([lowered.mask], names),
        score=printer.print([score], names, fast_tanh=plan.fast_tanh),
        biased_score=printer.print(
            [hasty_score(spec)], names | {bias_of(spec): "bias"}, fast_tanh=plan.fast_tanh
        )
        if plan.bias_bytes
        else None,
        # Whether the mask follows lists, in tiles that start at multiples of a power of two.
        follows_lists=bool(function_marks(spec))
        and is_summarised(spec, plan)
        and plan.tile_kv.bit_count() == 1,
        score_hides=lowered.score_hides,
        has_gaps=lowered.has_gaps,
        # Whether a pair needs an entry past the end of a table.
        overrun=printer.print([overrun(spec)], _TILE | {Q_IDX: "q_idx", KV_IDX: "kv_idx"})
        if "SHORT_TABLE" in reported_faults(spec, target)
        else None,
        reach=lowered.reach,
        earliest_key=printer.print([tile_bounds.earliest_key], _TILE),
        somewhere=None
        if tile_bounds.somewhere is TRUE
        else printer.print([tile_bounds.somewhere], _TILE),
        everywhere=printer.print([tile_bounds.everywhere], _TILE | {bounds.KV_LAST: _KV_LAST}),
        summary=summary,
        # The argument by which a loop's searches remember their place in a list.
        mark=", mark" if summary and summary.has_lists else "",
        measured=measured_code(key_trees(spec, plan), printer, _TILE) if summary else [],
        rope=rope_code(spec, plan.alignments["q"] // dtypes.itemsize(spec.dtype)),
        keys=passes.key_array(plan),
        # The WGSL functions that give the attention pass a quad.
        loaders={
            "q": "rotate_q" if spec.rope else "load_q",
            "k": "rotate_k" if plan.k_rotation == "inline" else f"load_{passes.key_array(plan)}",
            "v": "load_v",
        },
        prepass_keys=passes.PREPASS_KEYS[target],
        small_pass_threads=SMALL_PASS_THREADS,
        fan_in=FAN_IN,
        long_keys=LONG_KEYS,
        max_length=MAX_LENGTH,
    )


def shared_code(
    spec: Spec, lowered: Lowered, printer: Printer, marks: list[Marks]
) -> dict[str, object]:
    """What forward and backward templates read alike."""
    # A pair is kept if its 32-bit draw reaches the threshold.
    factor, threshold = f"{1 / (1 - spec.dropout)!r}f", math.ceil(spec.dropout * 2**32)
    return dict(
        dtype=spec.dtype,
        head_dim=spec.head_dim,
        v_head_dim=value_dim(spec),
        q_heads_per_kv=spec.q_heads_per_kv,
        packed=is_packed(spec),
        sinks=spec.sinks,
        dropout=dict(factor=factor, threshold=threshold) if spec.dropout else None,
        takes=spec.takes,
        block_size=spec.block_size,
        marks=marks,
        tables=[*lowered.tables.values(), *(x.array for x in marks)],
        plain_score=lowered.score is None,
        mask_reads_head="h" in lowered.mask.reads,
        helpers=printer.helpers,
    )


def cache_code(spec: Spec) -> SimpleNamespace | None:
    """None for plain rows of the queries' type."""
    # Those of a scale's array that count the batch or page, the head and the row.
    axes = (0, 1, 2) if spec.layout == "bhsd" else (0, 2, 1)
    return SimpleNamespace(kind=cache_type(spec), scale_axes=axes) if converts_cache(spec) else None


def terms_of(
    printer: Printer, level: str, index: Node, lowered: Lowered, names: dict[Node, str]
) -> Terms:
    """Print what `level` decides, and add its fields to `names` for the code that follows."""
    nodes = hoisted([lowered.mask, *filter(None, [lowered.score])], level) or [index]
    nodes.sort(key=lambda node: node is not index)
    code = printer.print(nodes, names | {index: index.value})
    labels: dict[Node, str] = {}
    limits = _limit_labels(lowered.mask) | {index: index.value}
    for node in nodes:
        label = f"{node.value}_value" if node.op == "load" else limits.get(node, "term")
        taken = label == "term" or label in labels.values()
        labels[node] = f"{label}_{len(labels)}" if taken else label
    if nodes[-1] is index:
        names[index] = level
        return Terms([], code)
    names |= {node: f"{level}.{label}" for node, label in labels.items()}
    types = TYPE_NAMES[printer.target]
    return Terms([(label, types[node.type]) for node, label in labels.items()], code)


def _limit_labels(mask: Node) -> dict[Node, str]:
    labels: dict[Node, str] = {}
    for node in walk(mask):
        for op, label in (("le", "last_key"), ("ge", "first_key")):
            if is_limit(node, op):
                labels.setdefault(node.args[1], label)
    return labels


def sequence_lengths(printer: Printer, spec: Spec, lowered: Lowered) -> list[tuple[str, Code]]:
    """Values from device arrays are clamped, so that no value can cause a stray access."""
    local = list(map(var, ("q_rows", "kv_rows", "q_len", "kv_len", "q_offset")))
    q_rows, kv_rows, q_len, kv_len, q_offset = local
    names = {node: node.value for node in (BATCH, *local)}

    def valid(table: str, rows: Node) -> Node:
        return clamp(lowered.tables[table].load(BATCH), ZERO, rows) if table in spec.takes else rows

    given = var("q_shift")
    if "q_offset" in spec.takes:
        given += clamp(lowered.tables["q_offset"].load(BATCH), -MAX_LENGTH, MAX_LENGTH)
    q_end, offset = q_offset + q_len, where(apply("ne", var("align_end"), 0), kv_len - q_len, given)
    if printer.target == "wgsl" and set(LENGTH_ARRAYS).isdisjoint(spec.takes):
        # The host knows the lengths, so one parameter does for two.
        q_end, offset = var("q_end"), var("q_end") - q_len
    steps = {
        "q_len": valid("q_lens", q_rows),
        "kv_len": valid("kv_lens", kv_rows),
        "q_offset": offset,
        # Keys past the last query's reach are never loaded, so they may hold anything.
        "seen_keys": kv_len
        if lowered.reach is None
        else clamp(q_end + lowered.reach, ZERO, kv_len),
    }
    return [(name, printer.print([node], names)) for name, node in steps.items()]
