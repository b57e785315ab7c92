"""How a WGSL attention call is cut to fit a device's bindings and its watchdog."""

from dataclasses import replace

from attngen.compiler.families.base import Plan, ceil_div, gathers
from attngen.compiler.families.cells import fits_cells
from attngen.compiler.key_marks import marks_of
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.bindings import pooled_tables
from attngen.compiler.manifest.boxes import Box, Reach, reaches_into
from attngen.compiler.manifest.parts import (
    QUERIES_END,
    SMALL_PASS_THREADS,
    Pass,
    Slicing,
    Survey,
    array_batch,
    product,
    results,
    scratch,
    tile_count,
)
from attngen.compiler.passes.decode import PARTIAL_BYTES, partial_words
from attngen.compiler.passes.key_blocks import listed_keys
from attngen.compiler.passes.marking import marking
from attngen.compiler.passes.minima import measured_bounds, measures_keys, measuring
from attngen.compiler.passes.summary import key_trees, row_words
from attngen.compiler.passes.survey import FINDINGS, survey_of
from attngen.compiler.passes.word_lists import PACKED_SKEW
from attngen.expr.distances import key_distances
from attngen.program import Record
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed, value_dim
from attngen.spec.operands import OPERANDS, PAIR_AXES

# Keys are sliced before a slice would have too few rows to fill a large GPU several times over.
_FILLING_ROWS = 2**17
# Fewer rows leave even a small GPU partly idle, and so take as long as this many.
_LEAST_ROWS = 2**12
# A call counts as sparse from so many keys for each that a tile visits.
_SPARSE = 8
_SOFTMAX_OPERATIONS = 32
_SCRATCH_BYTES = 2**28
_KEYS_ARE_SLICED: Formula = ["<=", 2, "key_slices"]


def attention_slicing(
    spec: Spec, plan: Plan, arch: Arch, arrays: list[Record], passes: list[Pass]
) -> Slicing | None:
    """None for CUDA, whose kernels address all of memory."""
    if arch.target != "wgsl":
        return None
    entries = {launch.entry for launch in passes}
    pooled = pooled_tables(arch, arrays, passes)
    # Packed sequences index a mask by their own rows, which only the device knows.
    by_pair = [x.name for x in OPERANDS.values() if x.axes == PAIR_AXES and not is_packed(spec)]
    tables = [name for name in by_pair if name in spec.takes and name not in pooled]
    by_name = {array["name"]: array for array in arrays}
    windowed = [by_name[x] for x in ("q", "out", "k", "v", "lse", *tables) if x in by_name]
    box = Box(
        reaches=[*reaches_into(windowed, spec.takes)],
        batch=array_batch(spec),
        group=spec.q_heads_per_kv,
        tile_rows=plan.tile_q,
        splits_tiles=not gathers(spec, plan),
        tile_keys=plan.tile_kv,
        spare_keys=plan.tile_kv * ("cu_seqlens_kv" in spec.takes),
    )
    whole: dict[str, Formula] = {"q_end": QUERIES_END}
    each: dict[str, Formula] = {}
    if "rotate_keys" in entries:
        box = replace(box, reaches=[*box.reaches, _rotated_keys(spec, box)])
    if plan.split or plan.stream:
        whole["partial_bytes"] = PARTIAL_BYTES
        each["partial_bytes"] = ["min", PARTIAL_BYTES, "room_bytes"]
    if "choose_rope_list" in entries:
        tiles = product(array_batch(spec), tile_count(spec, "q_len", plan.tile_q))
        each["switch_count"] = ["if", ["==", "slice", 0], tiles, 0]
    for launch in marking(spec, arch.target, gathers=gathers(spec, plan)):
        each[launch.count] = ["if", ["==", "slice", 0], launch.sizes[launch.count], 0]
    summarises = "summarise_mask" in entries
    work: Formula = ["*", _busy_rows(spec, plan), most_seen(spec, plan, "kv"), _pair_work(spec)]
    survey = _survey(spec, plan, work) if summarises else None
    slicing = _with_budgets(spec, plan, box, summarises=summarises, surveys=bool(survey)).slicing()
    # An axis of size 1 broadcasts, whatever stride the host gave it.
    strides: dict[str, Formula] = {
        f"{x}_stride{axis}": ["if", ["==", f"{x}_size{axis}", 1], 0, f"{x}_stride{axis}"]
        for x in tables
        for axis in range(4)
    }
    return replace(
        slicing,
        whole=slicing.whole | whole,
        work=work,
        derived=strides | slicing.derived,
        each=slicing.each | each,
        redirects=({"when": _KEYS_ARE_SLICED, "array": "out", "to": "carry"},),
        passes=(_join(spec),),
        conditions=_whole_keys(spec, plan, box) if plan.batch_invariant else (),
        survey=survey,
    )


def _survey(spec: Spec, plan: Plan, work: Formula) -> Survey | None:
    """None where bounds have no minima to search by, and for the few rows of a decode kernel."""
    bounds = measured_bounds(spec)
    has_minima = measures_keys(spec) and (bounds.row_minima or bounds.key_minima)
    if not has_minima or marks_of(spec) or plan.split:
        return None
    # Slices of less than a tile have tiles that the survey never judged.
    keeps_tiles: Formula = ["<=", ["min", "q_len", plan.tile_q], "row_step"]
    return survey_of(spec, ["kv"], measuring(spec, key_trees(spec, plan)), work, keeps_tiles)


def _surveyed_keys(spec: Spec, plan: Plan) -> Formula:
    """Each word of the summary, which covers the hidden keys too, counts as one pair."""
    keys: Formula = FINDINGS["kv"]
    if plan.stream:
        # Streaming visits longer tiles, and those that any head of a group sees.
        heads = spec.q_heads_per_kv if "h" in lower(spec).mask.reads else 1
        keys = product(keys, plan.stream.tile_kv // plan.tile_kv * heads)
    return ["+", keys, ["ceil_div", row_words(spec, plan, "kv_len"), plan.tile_q]]


def _whole_keys(spec: Spec, plan: Plan, box: Box) -> tuple[tuple[Formula, str], ...]:
    """Where keys are cut depends on the whole call, so a batch-invariant one has them uncut."""
    work = product(_LEAST_ROWS, _pair_work(spec), most_seen(spec, plan, "kv"))
    rule = "with batch_invariant, a head's keys must "
    return (
        (box.holds_all_keys(), rule + "fit in one binding: use pages, or leave it out"),
        (["<=", work, "max_work"], rule + "be few enough for this GPU's watchdog: leave it out"),
    )


def _rotated_keys(spec: Spec, box: Box) -> Reach:
    width = 4 * ceil_div(spec.head_dim, 4)
    head = product(box.key_reach, width)
    strides = {"batch": product(box.kv_heads("head_step"), head), "kv_heads": head, "keys": width}
    return Reach("rotated_k", spec.dtype, width, strides, is_scratch=True)


def _with_budgets(spec: Spec, plan: Plan, box: Box, *, summarises: bool, surveys: bool) -> Box:
    """The watchdog and the scratch arrays each allow a slice only so many rows in all."""
    pair, row_bytes = _pair_work(spec), 4 * partial_words(spec)
    timely: Formula = ["//", "max_work", ["*", pair, ["max", ["min", "seen_keys", "key_step"], 1]]]
    carried: Formula = ["//", ["min", "room_bytes", _SCRATCH_BYTES], 2 * row_bytes]
    limits: list[Formula] = [timely, ["if", _KEYS_ARE_SLICED, carried, "max_work"]]
    if plan.split or plan.stream:
        # A schedule keeps half the room for further splits.
        limits.append(["//", "room_bytes", row_bytes * (2 if plan.stream else 1)])
    if summarises:
        words = row_words(spec, plan, box.key_reach)
        # The long slices that a survey allows could otherwise fill a whole binding with words.
        room: Formula = ["min", "room_bytes", _SCRATCH_BYTES] if surveys else "room_bytes"
        limits.append(product(["//", room, ["*", 4, words]], plan.tile_q))
    filling: Formula = ["min", _busy_rows(spec, plan), _FILLING_ROWS]
    seen = most_seen(spec, plan, "kv", _surveyed_keys(spec, plan) if surveys else None)
    uncut: Formula = "timely_keys"
    if surveys:
        # Where most slices of the keys would be empty, those of fewer rows cost less.
        sparsity: Formula = ["//", "kv_len", ["*", _SPARSE, ["max", FINDINGS["kv"], 1]]]
        uncut = ["*", uncut, ["max", ["min", sparsity, ["//", filling, _LEAST_ROWS]], 1]]
    keys: Formula = ["if", ["<=", "seen_keys", uncut], "kv_len", "timely_keys"]
    group_rows: Formula = ["max", ["//", "row_budget", box.group], 1]
    return replace(
        box,
        budget_terms={
            "keys": {
                "seen_keys": seen,
                "timely_keys": ["//", "max_work", ["*", pair, filling]],
            },
            "rows": {"row_budget": ["min", *limits], "padded_rows": _padded_rows(spec, plan)},
            "heads": {"head_rows": ["max", "row_step", ["ceil_div", "padded_rows", "row_slices"]]},
        },
        budgets={
            "keys": "kv_len" if plan.batch_invariant else keys,
            "rows": ["ceil_div", "q_len", ["ceil_div", "padded_rows", group_rows]],
            "heads": ["max", box.group, ["//", "row_budget", "head_rows"]],
            "batch": ["//", "row_budget", ["*", "head_rows", "head_step"]],
        },
    )


def _pair_work(spec: Spec) -> int:
    return 2 * (spec.head_dim + value_dim(spec)) + _SOFTMAX_OPERATIONS


def _padded_rows(spec: Spec, plan: Plan) -> Formula:
    """Of one head. A tile takes as long whether or not it is full."""
    rows = product(tile_count(spec, "q_len", plan.tile_q), plan.tile_q)
    if plan.mix:
        # Emptier tiles are streamed.
        return ["min", rows, ["*", "q_len", ceil_div(plan.tile_q, plan.mix.few_queries)]]
    return rows


def _busy_rows(spec: Spec, plan: Plan) -> Formula:
    rows = product(array_batch(spec), "heads", _padded_rows(spec, plan))
    return rows if plan.split else ["max", rows, _LEAST_ROWS]


def most_seen(spec: Spec, plan: Plan, side: str, surveyed: Formula | None = None) -> Formula:
    """The most keys ("kv") that a tile of rows visits, or rows ("q") that a tile of keys does."""
    length = f"{side}_len"
    limits: list[Formula] = [surveyed] if surveyed else []
    if band := key_distances(lower(spec).mask):
        limits.append(band[1] - band[0] + plan.tile_q + 2 * plan.tile_kv)
    follows_lists = plan.split or (any(lower(spec).cell) and fits_cells(spec, plan))
    if spec.block_size and side == "kv" and follows_lists:
        limits.append(listed_keys(spec))
    if "cu_seqlens_kv" in spec.takes:
        limits.append(["*", PACKED_SKEW, ["ceil_div", length, "batch"]])
    return ["min", length, *limits] if limits else length


def _join(spec: Spec) -> Pass:
    rows: Formula = ["if", _KEYS_ARE_SLICED, ["*", "slice_batch", "slice_heads", "slice_rows"], 0]
    group_rows = SMALL_PASS_THREADS // ceil_div(value_dim(spec), 4)
    return Pass(
        entry="join_slices",
        count="join_count",
        sizes={"carried_rows": rows, "join_count": ["ceil_div", "carried_rows", group_rows]},
        writes=("carry", *results(spec)),
        scratch=(scratch("carry", "carried_rows", 2, partial_words(spec), dtype="float32"),),
    )
