"""The launches of a WGSL kernel with a schedule. See templates/wgsl/lib/schedule.

Only the device knows the lengths, so each size here is the most that any lengths can need.
"""

from dataclasses import replace

from attngen.compiler.families.base import Mix, Plan, ceil_div
from attngen.compiler.manifest.parts import Pass, array_batch, kv_heads, product, results, scratch
from attngen.compiler.passes.decode import MOST_SPLITS, merge_sizes, partial_words
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed

# Several for each that a large GPU runs at once, so that the last ones leave it idle only briefly.
_FILLING_ITEMS = 2048
_MOST_MERGE_WORKGROUPS = 8192
_JOB_WORDS = 8


def with_streams(spec: Spec, plan: Plan, mix: Mix, stream: Plan, attention: Pass) -> list[Pass]:
    """`attention` is the pass as it would be with no schedule."""
    sizes, words = _stream_sizes(spec, plan, mix, stream), partial_words(spec)
    slots = product(array_batch(spec), "q_tiles")
    # Entry q_tiles holds the totals. Packed jobs come before it, and padded ones after.
    jobs: Formula = ["+", "q_tiles", 1] if is_packed(spec) else ["+", "q_tiles", 1, slots]
    schedule = Pass(
        entry="schedule",
        count="schedule_count",
        sizes=sizes | {"schedule_count": 1},
        reads=tuple(name for name in attention.reads if name == "summary"),
        writes=("tiles", "jobs"),
        scratch=(scratch("tiles", ["+", slots, 1]), scratch("jobs", jobs, _JOB_WORDS)),
    )
    # Each sequence's last tile may be partly filled, and so may that of the padding after them.
    last_tiles: Formula = ["min", "batch", ["//", "q_len", mix.few_queries + 1]]
    tiles: Formula = ["+", ["//", "q_len", plan.tile_q], last_tiles, 1]
    work: Formula = ["*", "heads", slots if "q_lens" in spec.takes else tiles]
    tiled = replace(
        attention, sizes=attention.sizes | {"work_count": work}, reads=(*attention.reads, "tiles")
    )
    streamed = Pass(
        entry="stream_attention",
        threads=stream.threads,
        count="stream_count",
        sizes={"stream_count": ["+", "stream_blocks", "extra_items"]},
        reads=(*attention.reads, "jobs"),
        writes=("partials",),
        scratch=(scratch("partials", "partial_rows", words, dtype="float32"),),
    )
    merging = merge_sizes(spec, "streamed_rows")
    merge = Pass(
        entry="merge",
        count="merge_count",
        sizes=merging | {"merge_count": ["min", merging["merge_count"], _MOST_MERGE_WORKGROUPS]},
        reads=("partials", "jobs"),
        writes=results(spec),
    )
    return [schedule, tiled, streamed, merge]


def _stream_sizes(spec: Spec, plan: Plan, mix: Mix, stream: Plan) -> dict[str, Formula]:
    """Half the room for partial results is for each row's first split, and half for the rest."""
    assert stream.split
    block_rows = stream.split.units * stream.split.unit_rows
    head_blocks = product(kv_heads(spec), ceil_div(spec.q_heads_per_kv, stream.split.block_heads))
    long_tiles: Formula = ["//", mix.long_tiles, ["max", "heads", 1]]
    queries = ["+", product("batch", mix.few_queries), product(long_tiles, plan.tile_q)]
    tiles: Formula = ["+", "batch", long_tiles]
    query_blocks = ["+", ["//", "streamed_queries", stream.tile_q], tiles]
    parts = ["//", "partial_room", ["max", "streamed_rows", 1]]
    splits = ["ceil_div", "kv_len", mix.least_split_keys]
    extra_rows = ["*", "streamed_rows", "most_parts", ["-", "most_splits", 1]]
    return {
        "streamed_queries": ["min", product(array_batch(spec), "q_len"), queries],
        "streamed_rows": ["*", "streamed_queries", "heads"],
        "stream_blocks": ["*", ["min", query_blocks, "streamed_queries"], head_blocks],
        "partial_room": ["//", "partial_bytes", 2 * 4 * partial_words(spec)],
        "most_parts": ["max", 1, ["min", parts, stream.split.most_parts]],
        "most_splits": ["max", 1, ["min", splits, MOST_SPLITS]],
        "filling_items": ["max", 1, ["min", ["//", "partial_room", block_rows], _FILLING_ITEMS]],
        "extra_items": [
            "min",
            ["-", "filling_items", 1],
            ["*", "stream_blocks", ["-", "most_splits", 1]],
        ],
        "partial_rows": [
            "+",
            ["*", "streamed_rows", "most_parts"],
            ["min", ["*", "extra_items", block_rows], extra_rows],
        ],
    }
