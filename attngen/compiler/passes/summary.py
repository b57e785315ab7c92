"""The passes that sort tiles into hidden, partial and full, for masks that read tables.

A tile of rows has one word for every 16 key tiles that it can reach, or a list of them. Sequences
and heads that share a mask share words. templates/wgsl/lib/summary says what a word holds.
"""

from dataclasses import replace

from attngen.compiler.families.base import Plan, ceil_div, gathers, lengths_differ
from attngen.compiler.key_marks import mark_arrays
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import Pass, array_batch, scratch
from attngen.compiler.passes.minima import Trees, measured_bounds, measuring
from attngen.compiler.passes.word_lists import TILES_PER_WORD, list_sizes, room_needed
from attngen.expr.distances import key_distances
from attngen.expr.node import TRUE
from attngen.expr.table_bounds import reads_keys_by_block
from attngen.program.formula import Formula
from attngen.spec import Spec, traced_functions

THREADS = {"cuda": 256, "wgsl": 128}
# A workgroup takes a run of words, and each of its first threads one word.
_LONGEST_RUN = 128
# Runs stay short until there are this many, since one of a dense mask is slow.
_FILLING_RUNS = 4096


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


def key_trees(spec: Spec, plan: Plan) -> list[Trees]:
    terms = measured_bounds(spec).key_minima
    return [Trees("key", terms, plan.tile_kv, "key_minima")] if terms else []


def list_needs(spec: Spec, plan: Plan, target: str) -> list[Formula]:
    """None where words are few as they are: in a band, in a slice, and for few rows."""
    if band_words(spec, plan) or target == "wgsl" or plan.decodes:
        return []
    return room_needed(spec, plan.tile_q, row_words(spec, plan, "kv_len"))


def summary_passes(spec: Spec, plan: Plan, target: str) -> list[Pass]:
    if not is_summarised(spec, plan):
        return []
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

    rows = ("summary_batch", "summary_heads", "q_tiles")
    words = row_words(spec, plan, "kv_len")
    sizes = {
        "summary_batch": copies("b" in reads or lengths_differ(spec), array_batch(spec), 0),
        "summary_heads": copies("h" in reads, "heads", 1),
        "summary_words": words,
    }
    if needs := list_needs(spec, plan, target):
        del sizes["summary_words"]
        spare = len(measured_bounds(spec).row_minima)
        sizes |= list_sizes("summary", needs, ["*", *rows], words, spare)
    sizes["summary_size"] = ["*", *rows, "summary_words"]

    joined = "summary_room" if needs else 0
    passes = measuring(spec, key_trees(spec, plan), joined=joined)
    passes.append(_summarising(spec, plan, target, rows, has_lists=bool(needs)))
    return [replace(passes[0], sizes=sizes | passes[0].sizes), *passes[1:]]


def _summarising(
    spec: Spec, plan: Plan, target: str, rows: tuple[str, ...], *, has_lists: bool
) -> Pass:
    filling: Formula = ["ceil_div", "summary_size", _FILLING_RUNS]
    runs: Formula = ["ceil_div", "summary_words", "run_words"]
    count: Formula = ["*", *rows, "summary_runs"]
    if may_scan(spec, plan):
        # A summary of one tile could spare little. A mask of keys alone is soon searched, if short.
        tiles: Formula = ["if", ["==", "mask_stride2", 0], TILES_PER_WORD, 1]
        count = ["if", ["<=", "kv_len", ["*", tiles, plan.tile_kv]], 0, count]
    return Pass(
        entry="summarise_mask",
        threads=THREADS[target],
        count="summary_count",
        sizes={
            "run_words": ["max", ["min", filling, "summary_words", longest_run(spec, plan)], 1],
            "summary_runs": ["if", "summary_room", 1, runs] if has_lists else runs,
            "summary_count": count,
        },
        indexed=("summary_size",),
        reads=(*(x.array for x in key_trees(spec, plan)), *mark_arrays(spec)),
        writes=("summary",),
        scratch=(scratch("summary", "summary_size"),),
    )
