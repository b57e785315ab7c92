"""The launches of a decode kernel. templates/*/lib/decode_split explains their work."""

from attngen.compiler.families.base import Plan, Split, ceil_div
from attngen.compiler.manifest.parts import (
    SMALL_PASS_THREADS,
    Pass,
    array_batch,
    kv_heads,
    product,
    results,
    scratch,
)
from attngen.compiler.passes.key_blocks import listed_keys, sharing_heads
from attngen.program.formula import Formula
from attngen.spec import Spec, value_dim

FAN_IN = 16
# Each split costs scratch memory, and a block that may only find that it is not needed.
MOST_SPLITS, _MOST_BLOCKS, PARTIAL_BYTES = 128, 8192, 2**26
_ITEMS: Formula = ["max", "split_items", 1]
# A stream this long has keys enough for three blocks.
LONG_KEYS = 3072
# A second level of joins takes about as long, for each of a block's rows, as so many keys do.
_LEVEL_KEYS = 6


def cuda_decode(spec: Spec, plan: Plan, split: Split, reads: tuple[str, ...]) -> list[Pass]:
    """One pass, whose blocks join each other's results."""
    words = partial_words(spec)
    lengths_differ = not {"kv_lens", "cu_seqlens_kv"}.isdisjoint(spec.takes)
    lengths_differ &= spec.block_size is None
    room, filling = PARTIAL_BYTES // (4 * words), _cuda_filling(spec, plan, split)
    sizes = _sizes(spec, plan, split, filling, room, spare_splits=lengths_differ)
    slots: Formula = ["+", "splits", ["ceil_div", "splits", FAN_IN]]
    return [
        Pass(
            entry="attention",
            threads=plan.threads,
            count="work_count",
            sizes=sizes | {"partial_slots": ["if", ["<=", "splits", 1], 0, slots]},
            whole_sizes=sharing_heads(spec, split),
            reads=reads,
            writes=(*results(spec), "partials", "arrivals"),
            scratch=(
                scratch("partials", "all_rows", "partial_slots", words, dtype="float32"),
                scratch("arrivals", "split_items", "partial_slots", role="counters"),
            ),
            dynamic_shared=plan.shared_bytes,
        )
    ]


def wgsl_decode(spec: Spec, plan: Plan, split: Split, reads: tuple[str, ...]) -> list[Pass]:
    """Two passes, since WGSL lets no workgroup see what another has written."""
    words = partial_words(spec)
    parts = 1 if plan.details["joins_teams"] else split.most_parts
    room: Formula = ["//", "partial_bytes", 4 * words * parts]
    filling: dict[str, Formula] = {"filling_splits": ["max", 1, ["//", "filling_blocks", _ITEMS]]}
    sizes = _sizes(spec, plan, split, filling, room, spare_splits=True)
    affordable = ["//", ["//", "partial_bytes", 4 * words], ["max", "all_rows", 1]]
    attention = Pass(
        entry="attention",
        threads=plan.threads,
        count="work_count",
        sizes=sizes | {"most_parts": ["max", 1, ["min", parts, affordable]]},
        whole_sizes=sharing_heads(spec, split),
        reads=reads,
        writes=("partials",),
        scratch=(scratch("partials", "all_rows", "splits", "most_parts", words, dtype="float32"),),
    )
    merge = Pass(
        entry="merge",
        count="merge_count",
        sizes=merge_sizes(spec, "all_rows"),
        reads=("partials",),
        writes=results(spec),
    )
    return [attention, merge]


def merge_sizes(spec: Spec, rows: str) -> dict[str, Formula]:
    quads = ceil_div(value_dim(spec), 4)
    return {
        # Few rows have many parts each.
        "merge_lanes": ["if", ["<=", rows, 256], 16, 4],
        "merge_blocks": ["ceil_div", ["*", quads, "merge_lanes"], SMALL_PASS_THREADS],
        "merge_count": ["*", rows, "merge_blocks"],
    }


def partial_words(spec: Spec) -> int:
    return 4 * (1 + ceil_div(value_dim(spec), 4))


def _cuda_filling(spec: Spec, plan: Plan, split: Split) -> dict[str, Formula]:
    """The splits of each stream, and of a long one. A last round of few blocks is what to avoid."""
    keys = listed_keys(spec)
    most = [["ceil_div", "filling_blocks", _ITEMS], ["ceil_div", keys, plan.tile_kv]]
    of_long: Formula = "filling_splits"
    if split.runs_alone:
        most.append(["//", "multiprocessors", _ITEMS])
    else:
        # Two blocks to each multiprocessor stream faster than one, but take longer to join.
        of_long = ["max", of_long, ["min", ["//", ["*", 2, "multiprocessors"], _ITEMS], FAN_IN]]
    saved_keys = ["-", ["//", keys, FAN_IN], ["//", keys, "round_splits"]]
    level_keys = ["*", _LEVEL_KEYS * split.block_heads, ["min", "q_len", plan.tile_q]]
    level_pays, one_level = ["<=", level_keys, saved_keys], ["min", "round_splits", FAN_IN]
    # Whole streams would leave over a third of their rounds empty, and thirds of them fit better.
    places = ["*", "multiprocessors", ["ceil_div", _ITEMS, "multiprocessors"]]
    leaves_gaps = ["<=", ["+", ["*", 3, _ITEMS], 1], ["*", 2, places]]
    of_long = ["if", ["*", ["==", "round_splits", 1], leaves_gaps], 3, of_long]
    return {
        "round_splits": ["max", 1, ["min", *most]],
        "filling_splits": ["if", level_pays, "round_splits", one_level],
        "long_splits": ["if", ["<=", LONG_KEYS, keys], of_long, "filling_splits"],
    }


def _sizes(
    spec: Spec,
    plan: Plan,
    split: Split,
    filling: dict[str, Formula],
    room: Formula,
    *,
    spare_splits: bool,
) -> dict[str, Formula]:
    """Scratch has `room` for so many rows' splits. Spare splits let a long sequence spread."""
    head_blocks: Formula = ceil_div(spec.q_heads_per_kv, split.block_heads)
    head_blocks = "group_blocks" if sharing_heads(spec, split) else head_blocks
    wanted: Formula = "long_splits" if "long_splits" in filling else "filling_splits"
    if spare_splits:
        rounds = ["ceil_div", listed_keys(spec), ["*", split.split_keys, "filling_splits"]]
        spare = ["min", ["*", rounds, "filling_splits"], ["//", _MOST_BLOCKS, _ITEMS]]
        wanted = ["max", wanted, spare]
    if plan.batch_invariant:
        wanted = 1
    affordable = ["//", room, ["max", "all_rows", 1]]
    tiles = ["ceil_div", listed_keys(spec), plan.tile_kv]
    return {
        "all_rows": product(array_batch(spec), "heads", "q_len"),
        "split_items": product(array_batch(spec), kv_heads(spec), head_blocks, "q_tiles"),
        "filling_blocks": split.filling_blocks,
        **filling,
        "splits": ["max", 1, ["min", wanted, affordable, tiles, MOST_SPLITS]],
        "work_count": ["*", "split_items", "splits"],
    }
