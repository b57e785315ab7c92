"""The launches of the backward kernel on tensor cores, where they differ from the general ones."""

from dataclasses import replace

from attngen.compiler.families.base import Plan, cached_keys, ceil_div
from attngen.compiler.families.cuda.backward import PRODUCER_THREADS
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import Pass, array_batch, kv_heads, product, scratch
from attngen.compiler.passes.backward import Stages, launch_of, rotated_arrays
from attngen.compiler.passes.word_lists import TILES_PER_WORD, list_sizes, room_needed
from attngen.expr.distances import key_distances
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed

# With fewer blocks for each multiprocessor, a group's query heads are split between blocks.
_LEAST_WAVES = 2


def may_have_huge_scores(spec: Spec) -> bool:
    """Whether one huge term may round all of a row's scores to the same value."""
    return spec.score_mod is not None or "bias" in spec.takes


def tensor_core_stages(spec: Spec, plan: Plan, general: Stages, *, deterministic: bool) -> Stages:
    def launch(entry: str, count: Formula, **rest: object) -> Pass:
        return launch_of(entry, plan, count, (), **rest)

    sides = ("kv", "q") if deterministic else ("kv",)
    opening = [
        replace(x, scratch=tuple(_narrowed(spec, array) for array in x.scratch))
        for x in general.opening
    ]
    opening += [launch("settle_rows", "q_blocks")] * may_have_huge_scores(spec)
    opening += [_summary(spec, plan, side) for side in sides if lower(spec).bounds.opaque]

    is_grouped = spec.q_heads_per_kv > 1
    sizes = _head_groups(spec, "kv") | (_splits(spec, plan) if is_grouped else {})
    blocks = product("kv_blocks", "splits" if is_grouped else 1)
    keys = _visiting(spec, plan, launch("key_gradients", blocks), "kv")
    counter = (scratch("work_counter", 1, role="counters"),) * plan.persistent
    by_key = [replace(keys, sizes=sizes | keys.sizes, scratch=counter)]
    if is_grouped:
        count: Formula = ["if", ["<=", "splits", 1], 0, "kv_blocks"]
        floats = "splits", count, plan.details["held"], plan.threads
        parts = scratch("split_sums", *floats, dtype="float32")
        by_key.append(launch("join_splits", count, scratch=(parts,)))

    if deterministic:
        flag = scratch("keys_are_spoilt", 1)
        rows = _visiting(spec, plan, launch("query_gradients", "q_blocks"), "q")
        rows = replace(rows, sizes=_head_groups(spec, "q") | rows.sizes, scratch=(flag,))
    else:
        # Packed sequences start anywhere, so each may need one strip of 16 rows more.
        strips: Formula = ["ceil_div", "q_len", 16]
        strips = ["+", strips, "batch"] if is_packed(spec) else strips
        shape = array_batch(spec), "heads", "q_strips", 256 * ceil_div(spec.head_dim, 16)
        sums = scratch("query_sums", *shape, dtype="float32")
        rows = launch("finish_queries", "q_blocks", scratch=(sums,))
        rows = replace(rows, sizes={"q_strips": strips} | rows.sizes)
    return Stages(opening, [], [*by_key, rows], general.closing)


def _visiting(spec: Spec, plan: Plan, launch: Pass, side: str) -> Pass:
    """A pass that owns tiles of `side`, and visits their pairs."""
    launch = replace(launch, dynamic_shared=plan.shared_bytes)
    if not plan.persistent:
        return launch
    q, k = (f"rotated_{x}" if x in rotated_arrays(spec) else x for x in "qk")
    rows, keys = (q, "grad_out"), (k, "v")
    owned, visited = (keys, rows) if side == "kv" else (rows, keys)
    heights = dict.fromkeys(owned, plan.tile_kv) | dict.fromkeys(visited, plan.tile_q)
    boxes = {name: (height, plan.panel_columns) for name, height in heights.items()}
    threads = plan.threads + PRODUCER_THREADS
    return replace(launch, threads=threads, persistent=True, tensor_map_boxes=boxes)


def _narrowed(spec: Spec, array: dict[str, object]) -> dict[str, object]:
    is_copy = array["name"] in ("rotated_q", "rotated_k")
    return array | {"dtype": spec.dtype} if is_copy else array


def _head_groups(spec: Spec, side: str) -> dict[str, Formula]:
    """How many heads run together, so that what their blocks visit stays in the L2 cache."""
    # Rows come with the float32 sums of their gradients, and for each query head of the group.
    cached = cached_keys(spec) // (2 * spec.q_heads_per_kv if side == "kv" else 1)
    length = "q_len" if side == "kv" else "kv_len"
    heads = product(array_batch(spec), kv_heads(spec) if side == "kv" else "heads")
    fitting: Formula = ["max", ["//", cached, ["max", length, 1]], 1]
    return {f"{side}_heads": heads, f"{side}_group_heads": ["min", fitting, f"{side}_heads"]}


def _splits(spec: Spec, plan: Plan) -> dict[str, Formula]:
    filling = product("multiprocessors", _LEAST_WAVES * 256 // plan.threads)
    wanted: Formula = ["ceil_div", filling, ["max", "kv_blocks", 1]]
    return {
        "split_heads": ["ceil_div", spec.q_heads_per_kv, wanted],
        "splits": ["ceil_div", spec.q_heads_per_kv, "split_heads"],
    }


def _words(plan: Plan, side: str) -> Formula:
    return ["ceil_div", "q_len" if side == "kv" else "kv_len", TILES_PER_WORD * plan.tile_q]


def summary_needs(spec: Spec, plan: Plan, side: str) -> list[Formula]:
    """The room that a list needs, for a tile of `side`. None if it never has lists."""
    if band := key_distances(lower(spec).mask):
        return [ceil_div(band[1] - band[0] + plan.tile_kv, TILES_PER_WORD * plan.tile_q) + 3]
    return room_needed(spec, plan.tile_kv, _words(plan, side), owns_keys=side == "kv")


def _summary(spec: Spec, plan: Plan, side: str) -> Pass:
    """For each tile of `side`, which steps along the other side show pairs or hide them."""
    heads: Formula = "heads" if "h" in lower(spec).mask.reads else 1
    stem, tiles = f"{side}_summary", product(array_batch(spec), heads, f"{side}_tiles")
    sizes, count = {f"{stem}_words": _words(plan, side)}, f"{stem}_size"
    blocks: Formula = count
    if needs := summary_needs(spec, plan, side):
        sizes = list_sizes(stem, needs, tiles, _words(plan, side))
        blocks = ["if", f"{stem}_room", tiles, count]
    sizes[count] = product(tiles, f"{stem}_words")
    array = scratch(stem, count)
    summary = launch_of(f"summarise_{side}_tiles", plan, blocks, (), scratch=(array,))
    return replace(summary, sizes=sizes | summary.sizes, indexed=(count,))
