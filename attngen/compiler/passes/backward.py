"""The launches of a backward kernel, and how WGSL spreads them over submissions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attngen.compiler.families.base import Plan, ceil_div
from attngen.compiler.key_marks import mark_arrays, marks_of
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import (
    Pass,
    Slicing,
    array_batch,
    kv_heads,
    product,
    scratch,
    tile_count,
)
from attngen.compiler.passes.minima import Trees, measured_bounds, measures_keys, measuring
from attngen.compiler.passes.slices import most_seen
from attngen.compiler.passes.survey import FINDINGS, survey_of
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.spec import Spec, value_dim
from attngen.spec.rope import switch_position

_SIDES = {"q": "q", "k": "kv"}
_PAIR_OPERATIONS = 64
# Fewer workgroups leave even a small GPU partly idle, and so take as long as this many.
_LEAST_BLOCKS = 16
# q, k, v, grad_out, the statistics, and the two gradients.
_KEY_BUFFERS = 7
# Trying fewer pairs than this costs less than the passes that measure a mask's terms.
_MEASURED_PAIRS = 2**26
_TOO_LONG = (
    "the sequences must be shorter, or one workgroup's gradients could outlast the device's "
    "watchdog"
)


class Stages(NamedTuple):
    """The passes, in order. Only those that visit pairs take long."""

    opening: list[Pass]
    by_query: list[Pass]
    by_key: list[Pass]
    closing: list[Pass]


def rotated_arrays(spec: Spec) -> str:
    return spec.rope.rotate if spec.rope else ""


def backward_sizes(spec: Spec, plan: Plan) -> dict[str, Formula]:
    sizes: dict[str, Formula] = {}
    for side, heads in (("q", "heads"), ("kv", kv_heads(spec))):
        sizes[f"{side}_tiles"] = tile_count(spec, f"{side}_len", plan.tile_kv)
        sizes[f"{side}_blocks"] = product(array_batch(spec), heads, f"{side}_tiles")
    return sizes


def launch_of(
    entry: str, plan: Plan, count: Formula, reads: Sequence[str], *writes: str, **rest: Any
) -> Pass:
    name = f"blocks_of_{entry}"
    fields: dict[str, Any] = dict(threads=plan.threads, count=name, sizes={name: count}) | rest
    return Pass(entry=entry, **fields, reads=tuple(reads), writes=writes)


def key_passes(spec: Spec, arch: Arch) -> dict[str, str]:
    """Each with the arrays whose gradients it sums. Marks take a buffer, and tables one more."""
    marks, lowered = mark_arrays(spec), lower(spec)
    has_tables = bool(spec.block_size or lowered.tables.keys() - lowered.only_marked)
    needed = _KEY_BUFFERS + len(marks) + has_tables
    if marks and arch.target == "wgsl" and arch.storage_buffers < needed:
        return {"key_gradients": "k", "value_gradients": "v"}
    return {"key_gradients": "kv"}


def mask_trees(spec: Spec, arch: Arch, plan: Plan) -> list[Trees]:
    """Lists of blocks bound the search as they are. Minima take a buffer, and tables one more."""
    has_room = arch.target == "cuda" or arch.storage_buffers >= _KEY_BUFFERS + 2
    if not (lower(spec).bounds.opaque and measures_keys(spec) and has_room) or marks_of(spec):
        return []
    bounds, trees = measured_bounds(spec), list[Trees]()
    for side, terms in (("row", bounds.row_minima), ("key", bounds.key_minima)):
        leaf, start = math.gcd(plan.tile_q, plan.tile_kv), trees[0].size if trees else None
        trees += [Trees(side, terms, leaf, "minima", start, is_optional=True)] * bool(terms)
    return trees


def _measuring(spec: Spec, plan: Plan, trees: list[Trees]) -> list[Pass]:
    # On tensor cores, heads share their tries.
    shares = "mma" in plan.features or "wgmma" in plan.features
    heads = 1 if shares and "h" not in lower(spec).mask.reads else "heads"
    wanted: Formula = ["<=", _MEASURED_PAIRS, product("batch", heads, "q_len", "kv_len")]
    return measuring(spec, trees, wanted)


def _with_own_count(launch: Pass) -> Pass:
    """Later slices skip the pass, and still learn from its usual count that it has run."""
    name = f"blocks_of_{launch.entry}"
    return replace(launch, count=name, sizes=launch.sizes | {name: launch.count})


def stages_of(
    spec: Spec, arch: Arch, plan: Plan, tables: Mapping[str, bool], *, sinks: bool, sliced: bool
) -> Stages:
    """`tables` names the gradients of tables, each with whether any pair adds to it."""

    def launch(entry: str, count: Formula, reads: Sequence[str], *writes: str, **rest: Any) -> Pass:
        return launch_of(entry, plan, count, reads, *writes, **rest)

    turned = rotated_arrays(spec)
    q, k = (f"rotated_{x}" if x in turned else x for x in "qk")
    operands: tuple[str, ...] = (q, k, "v", "grad_out")
    lse = ["lse", *["grad_lse"] * ("lse" in spec.takes)]
    trees = mask_trees(spec, arch, plan)
    operands += (*mark_arrays(spec), *["minima"] * bool(trees))
    statistics = scratch("statistics", array_batch(spec), "heads", "q_len", 4, dtype="float32")
    opening = [
        *(_with_own_count(x) if sliced else x for x in _measuring(spec, plan, trees)),
        launch(
            "find_deltas",
            "q_blocks",
            ["out", "grad_out", *lse],
            "statistics",
            scratch=(statistics,),
        ),
    ]
    by_query = [launch("query_gradients", "q_blocks", operands, f"grad_{q}", "statistics")]
    reads = (*operands, "statistics")
    written = {"k": f"grad_{k}", "v": "grad_v"}
    by_key = [
        launch(entry, "kv_blocks", reads, *map(written.__getitem__, arrays))
        for entry, arrays in key_passes(spec, arch).items()
    ]
    closing = [launch("sink_gradients", "heads", ["statistics"], "grad_sinks")] * sinks
    for table, is_summed in tables.items():
        blocks = ["ceil_div", f"elements_of_{table}", plan.threads]
        opening.append(launch(f"clear_{table}", blocks, (), table))
        by_query += [launch(f"sum_{table}", "q_blocks", reads, table)] * is_summed
    flag = ["rope_is_long"] if spec.rope and switch_position(spec.rope) else []
    for name, side in _SIDES.items() if flag else ():
        zeroed = (scratch(*flag, 1, role="zeroed_scratch"),) * (side == "q")
        opening.append(launch(f"find_far_{name}", f"{side}_blocks", (), *flag, scratch=zeroed))
    for name in turned:
        side, heads = _SIDES[name], "heads" if name == "q" else kv_heads(spec)
        shape = array_batch(spec), heads, f"{side}_len", 4 * ceil_div(spec.head_dim, 4)
        copy, gradient = f"rotated_{name}", f"grad_rotated_{name}"
        both = tuple(scratch(x, *shape, dtype="float32") for x in (copy, gradient))
        count = f"{side}_blocks"
        opening.append(launch(f"rotate_{name}", count, [name, *flag], copy, scratch=both))
        closing.append(launch(f"unrotate_{name}", count, [gradient, *flag], f"grad_{name}"))
    return Stages(opening, by_query, by_key, closing)


def _block_work(spec: Spec, plan: Plan, *, surveyed: bool) -> dict[str, Formula]:
    """The operations of one workgroup that owns rows, and of one that owns keys."""
    pair = plan.tile_kv * (4 * (spec.head_dim + value_dim(spec)) + _PAIR_OPERATIONS)
    seen = {x: most_seen(spec, plan, x, FINDINGS[x] if surveyed else None) for x in FINDINGS}
    return {
        "q": product(["max", seen["kv"], 1], pair),
        "kv": product(["max", seen["q"], 1], pair * spec.q_heads_per_kv),
    }


def _is_timely(work: Mapping[str, Formula]) -> Formula:
    return ["<=", ["*", ["max", *work.values()], _LEAST_BLOCKS], "max_work"]


def backward_slicing(spec: Spec, arch: Arch, plan: Plan, stages: Stages) -> Slicing:
    """Runs of workgroups: all that own rows, then all that own keys. Arrays are bound whole."""
    trees = mask_trees(spec, arch, plan)
    dense, work = (_block_work(spec, plan, surveyed=x) for x in (False, bool(trees)))
    visits = {"q": len(stages.by_query), "kv": len(stages.by_key)}
    whole: Formula = ["+", *(["*", f"{x}_blocks", product(dense[x], visits[x])] for x in visits)]
    measures = _measuring(spec, plan, trees)
    derived: dict[str, Formula] = {}
    each: dict[str, Formula] = {}
    for side, passes, start in (("q", stages.by_query, 0), ("kv", stages.by_key, "q_slices")):
        blocks, step, first = f"{side}_blocks", f"{side}_step", f"first_{side}_block"
        derived[step] = ["max", ["//", "max_work", product(work[side], visits[side])], 1]
        derived[f"{side}_slices"] = ["max", ["ceil_div", blocks, step], 1]
        each[first] = ["*", ["-", "slice", start], step]
        count = ["if", ["<=", start, "slice"], ["min", step, ["-", blocks, first]], 0]
        each |= {launch.count: count for launch in passes}
    total: Formula = ["+", "q_slices", "kv_slices"]
    for passes, number in ((stages.opening, 0), (stages.closing, ["-", total, 1])):
        each |= {x.count: ["if", ["==", "slice", number], x.sizes[x.count], 0] for x in passes}
    return Slicing(
        whole={"first_q_block": 0, "first_kv_block": 0},
        renames=[],
        work=whole,
        derived=derived,
        count=total,
        each=each,
        windows={},
        conditions=((_is_timely(dense), _TOO_LONG),),
        survey=survey_of(spec, list(FINDINGS), measures, whole, _is_timely(work))
        if trees
        else None,
        waives=True,
    )
