"""The launches of a kernel whose work follows the lengths. See templates/cuda/lib/ragged."""

from dataclasses import replace

from attngen.compiler.families.base import Plan, Ragged
from attngen.compiler.manifest.parts import Pass, array_batch, product, results, scratch
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed, value_dim

# No split takes under a quarter of a block's share of the keys.
_SPLITS_TO_A_BLOCK = 4


def scheduled(spec: Spec, plan: Plan, ragged: Ragged, attention: Pass) -> list[Pass]:
    """`attention` is the pass as it would be with no schedule."""
    splits = ["min", ["ceil_div", "kv_len", ragged.least_split_keys], ragged.most_splits]
    all_rows = product(array_batch(spec), "heads", "q_len", "most_splits")
    split_rows = ["min", all_rows, product(_SPLITS_TO_A_BLOCK * plan.tile_q, "blocks")]
    if plan.batch_invariant:
        # Only a sequence of one tile is split, and each of its rows' splits takes a key or more.
        tile_rows = product("batch", "heads", plan.tile_q, "most_splits")
        split_rows = ["min", all_rows, tile_rows, product("batch", "kv_len")]
    sizes: dict[str, Formula] = {
        "tile_count": attention.sizes["work_count"],
        "most_splits": ["max", splits, 1],
        "blocks": [
            "min",
            ["*", "tile_count", "most_splits"],
            product(ragged.residents, "multiprocessors"),
        ],
        "partial_rows": ["if", ["<=", "most_splits", 1], 0, split_rows],
        # What follows the last packed sequence is padding, which is a job too.
        "job_count": ["+", "batch", 1] if is_packed(spec) else "batch",
        "schedule_count": ["min", "blocks", 1],
    }
    schedule = Pass(
        entry="schedule",
        threads=ragged.threads,
        count="schedule_count",
        sizes=sizes,
        writes=("jobs", "tickets"),
        scratch=(scratch("jobs", ["+", "job_count", 1], 4), scratch("tickets", 2)),
    )
    rows, columns = product(plan.column_parts, "partial_rows"), value_dim(spec) // plan.column_parts
    partials = (
        scratch("partials", rows, columns + 8, dtype="float32"),
        scratch("arrivals", rows, role="counters"),
    )
    writes = (*results(spec), "tickets", "partials", "arrivals")
    attention = replace(attention, count="blocks", persistent=False, sizes={})
    return [schedule, replace(attention, writes=writes, scratch=partials)]
