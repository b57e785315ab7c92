"""The passes that sort tiles into hidden, partial and full, for masks that read tables.

A tile of rows has one word for every 16 key tiles that it can reach. Sequences and heads that share
a mask share words. templates/wgsl/lib/summary.wgsl.jinja says what a word holds.
"""

from functools import lru_cache

from attngen.compiler.families.base import Plan, ceil_div, gathers
from attngen.compiler.key_marks import for_bounds, mark_arrays
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import Pass, array_batch, product, scratch
from attngen.expr.distances import key_distances
from attngen.expr.node import TRUE, Node
from attngen.expr.table_bounds import TableBounds, reads_keys_by_block, table_bounds
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed, traced_functions
from attngen.spec.pairs import ROW_OFFSET, VALID_KEYS

TILES_PER_WORD = 16
THREADS = {"cuda": 256, "wgsl": 128}
# A workgroup takes a run of words, and each of its first threads one word.
_LONGEST_RUN = 128
# Runs stay short until there are this many, since one of a dense mask is slow.
_FILLING_RUNS = 4096
# Trying the pairs of a narrower band costs less than a pass that measures the keys.
_MEASURED_BAND = 2048


def is_summarised(spec: Spec, plan: Plan) -> bool:
    if gathers(spec, plan):
        return False
    bounds, function = lower(spec).bounds, traced_functions(spec).get("mask_mod")
    if function and plan.persistent and bounds.somewhere is not TRUE and not bounds.opaque:
        # Tensor cores would idle while a block searched, and bounds settle such tiles at once.
        return reads_keys_by_block(function.node, plan.tile_kv)
    return bounds.opaque


def may_scan(spec: Spec, plan: Plan) -> bool:
    """Whether the attention pass can search the `mask` itself, and spare some calls a summary."""
    return plan.searches_by_warp and "mask" in spec.takes and not (spec.mask_mod or spec.block_size)


@lru_cache(maxsize=256)
def summary_bounds(spec: Spec) -> TableBounds:
    mask = lower(spec).mask
    band = key_distances(mask)
    # Packed sequences each count their keys from 0, and have few.
    measures = not is_packed(spec) and (band is None or band[1] - band[0] > _MEASURED_BAND)

    def is_measurable(term: Node) -> bool:
        is_of_any_sequence = term.reads.isdisjoint((ROW_OFFSET.value, VALID_KEYS.value))
        return "kv_idx" not in term.reads or (measures and is_of_any_sequence)

    return table_bounds(for_bounds(mask), is_measurable)


def band_words(spec: Spec, plan: Plan) -> int | None:
    """The most words that a tile of rows can reach, if the mask keeps keys near their queries."""
    if (band := key_distances(lower(spec).mask)) is None:
        return None
    return ceil_div(band[1] - band[0] + plan.tile_q, TILES_PER_WORD * plan.tile_kv) + 1


def longest_run(spec: Spec, plan: Plan) -> int:
    return min(band_words(spec, plan) or _LONGEST_RUN, _LONGEST_RUN)


def row_words(spec: Spec, plan: Plan, keys: Formula) -> Formula:
    words: Formula = ["ceil_div", keys, TILES_PER_WORD * plan.tile_kv]
    return ["min", words, most] if (most := band_words(spec, plan)) else words


def measured_axes(spec: Spec) -> frozenset[str]:
    """Those of "b" and "h" along which the keys' minima differ."""
    terms = summary_bounds(spec).key_minima.values()
    return frozenset(name for name in "bh" if any(name in term.reads for term in terms))


def summary_passes(spec: Spec, plan: Plan, target: str) -> list[Pass]:
    if not is_summarised(spec, plan):
        return []
    measuring = [_measuring(spec, plan)] if summary_bounds(spec).key_minima else []
    function = traced_functions(spec).get("mask_mod")
    reads = function.node.reads if function else frozenset()

    def copies(differs: bool, size: Formula, axis: int) -> Formula:
        if differs or size == 1:
            return size
        if spec.block_size:
            shared = [
                ["==", f"{x}_size{axis}", 1] for x in ("mask", "key_blocks") if x in spec.takes
            ]
            return ["if", ["min", 1, *shared], ["min", size, 1], size]
        return ["min", f"mask_size{axis}", size] if "mask" in spec.takes else 1

    lengths_differ = not {"q_lens", "kv_lens", "q_offset"}.isdisjoint(spec.takes)
    rows = ("summary_batch", "summary_heads", "q_tiles")
    filling: Formula = ["ceil_div", "summary_size", _FILLING_RUNS]
    runs: Formula = ["*", *rows, "summary_runs"]
    if may_scan(spec, plan):
        # A summary of one tile could spare little. A mask of keys alone is soon searched, if short.
        tiles: Formula = ["if", ["==", "mask_stride2", 0], TILES_PER_WORD, 1]
        runs = ["if", ["<=", "kv_len", ["*", tiles, plan.tile_kv]], 0, runs]
    summarising = Pass(
        entry="summarise_mask",
        threads=THREADS[target],
        count="summary_count",
        sizes={
            "summary_batch": copies("b" in reads or lengths_differ, array_batch(spec), 0),
            "summary_heads": copies("h" in reads, "heads", 1),
            "summary_words": row_words(spec, plan, "kv_len"),
            "summary_size": ["*", *rows, "summary_words"],
            "run_words": ["max", ["min", filling, "summary_words", longest_run(spec, plan)], 1],
            "summary_runs": ["ceil_div", "summary_words", "run_words"],
            "summary_count": runs,
        },
        indexed=("summary_size",),
        reads=("key_minima",) * len(measuring) + mark_arrays(spec),
        writes=("summary",),
        scratch=(scratch("summary", "summary_size"),),
    )
    return [*measuring, summarising]


def _measuring(spec: Spec, plan: Plan) -> Pass:
    """Finds the minima of the keys' terms in each tile, and in each word's tiles together."""
    axes, terms = measured_axes(spec), len(summary_bounds(spec).key_minima)
    return Pass(
        entry="measure_keys",
        count="measure_count",
        sizes={
            "measured_heads": "heads" if "h" in axes else 1,
            "measured_words": ["ceil_div", "kv_len", TILES_PER_WORD * plan.tile_kv],
            "measure_count": product(
                *["batch"] * ("b" in axes), "measured_heads", "measured_words"
            ),
            "minima_size": ["*", "measure_count", (TILES_PER_WORD + 1) * terms],
        },
        indexed=("minima_size",),
        reads=mark_arrays(spec),
        writes=("key_minima",),
        scratch=(scratch("key_minima", "minima_size"),),
    )
