"""Sizes for the pass that sorts tiles into hidden, partial and full where bounds cannot.

It writes one word for every 16 key tiles of a query tile: bit `i` says that tile `i` shows some
pair, and bit `16 + i` that it hides some.
"""

from attngen.families.base import Plan, ceil_div
from attngen.formula import Formula
from attngen.program import Record
from attngen.spec import Spec, is_packed, traced_functions

TILES_PER_WORD = 16


def summary_threads(plan: Plan) -> int:
    """About 8 columns to a thread."""
    return min(32 * ceil_div(TILES_PER_WORD * plan.tile_kv, 8 * 32), 256)


def summary_columns(plan: Plan) -> int:
    return ceil_div(TILES_PER_WORD * plan.tile_kv, summary_threads(plan))


def summary_array() -> Record:
    return {"name": "summary", "role": "scratch", "dtype": "int32", "shape": ["summary_count"]}


def summary_sizes(spec: Spec, plan: Plan) -> dict[str, Formula]:
    """Sequences and heads that share a mask share its summary."""
    function = traced_functions(spec).get("mask_mod")
    reads = function.node.reads if function else frozenset()

    def copies(differs: bool, size: str, axis: int) -> Formula:
        if differs:
            return size
        return ["min", f"mask_size{axis}", size] if "mask" in spec.takes else 1

    lengths_differ = not {"q_lens", "kv_lens", "q_offset"}.isdisjoint(spec.takes)
    return {
        "summary_batch": 1
        if is_packed(spec)
        else copies("b" in reads or lengths_differ, "batch", 0),
        "summary_heads": copies("h" in reads, "heads", 1),
        "summary_words": ["ceil_div", "kv_len", TILES_PER_WORD * plan.tile_kv],
        "summary_count": ["*", "summary_batch", "summary_heads", "q_tiles", "summary_words"],
    }
