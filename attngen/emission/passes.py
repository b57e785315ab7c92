"""The launches of an attention kernel, with the scratch arrays and sizes that each brings."""

from dataclasses import dataclass, field

from attngen import dtypes
from attngen.families.base import Plan, Split, ceil_div
from attngen.formula import Formula
from attngen.lowering import lower
from attngen.program import Record
from attngen.rope import switch_position
from attngen.spec import Spec, is_packed, traced_functions, value_dim

TILES_PER_WORD = 16
SMALL_PASS_THREADS = 128
PREPASS_KEYS = 32
# Heads run together in groups whose K and V take about this much of the L2 cache.
_CACHE_BYTES = 16 * 2**20
_MOST_SPLITS, _MOST_SPLIT_BLOCKS, _PARTIAL_BYTES = 128, 8192, 2**26


@dataclass(frozen=True, kw_only=True)
class Pass:
    entry: str
    threads: int
    count: str
    """The derived size that counts its blocks."""
    sizes: dict[str, Formula]
    reads: tuple[str, ...] = ()
    """Beside the tables, which every pass may read."""
    writes: tuple[str, ...]
    scratch: tuple[Record, ...] = ()
    dynamic_shared: int = 0
    persistent: bool = False
    tensor_map_rows: dict[str, int] = field(default_factory=dict)


def passes_of(spec: Spec, plan: Plan) -> list[Pass]:
    summary = [_summary(spec, plan)] if lower(spec).bounds.opaque else []
    switch = [_list_switch(spec)] if spec.rope and switch_position(spec.rope) else []
    flag = ("rope_is_long",) * len(switch)
    prepass = [_key_rotation(spec, plan, flag)] if plan.k_rotation == "prepass" else []
    reads = ("q", key_array(plan), "v", *("summary",) * len(summary), *flag)
    if plan.split is None:
        return [*summary, *switch, *prepass, _attention(spec, plan, reads)]
    return [*summary, *switch, *prepass, *_decode(spec, plan, plan.split, reads)]


def shared_sizes(spec: Spec, plan: Plan) -> dict[str, Formula]:
    # Packed sequences start anywhere, so each may need one tile more. So may the padding.
    if is_packed(spec):
        return {"q_tiles": ["+", ["//", "q_len", plan.tile_q], "batch", 1]}
    return {"q_tiles": ["ceil_div", "q_len", plan.tile_q]}


def key_array(plan: Plan) -> str:
    """The array from which the attention pass reads its keys."""
    return "rotated_k" if plan.k_rotation == "prepass" else "k"


def array_batch(spec: Spec) -> Formula:
    return 1 if is_packed(spec) else "batch"


def kv_heads(spec: Spec) -> Formula:
    return "heads" if spec.q_heads_per_kv == 1 else ["//", "heads", spec.q_heads_per_kv]


def summary_threads(plan: Plan) -> int:
    """About 8 columns to a thread."""
    return min(32 * ceil_div(TILES_PER_WORD * plan.tile_kv, 8 * 32), 256)


def summary_columns(plan: Plan) -> int:
    return ceil_div(TILES_PER_WORD * plan.tile_kv, summary_threads(plan))


def _attention(spec: Spec, plan: Plan, reads: tuple[str, ...]) -> Pass:
    key_bytes = (spec.head_dim + value_dim(spec)) * dtypes.itemsize(spec.dtype)
    cached_kv_heads: Formula = ["max", 1, ["//", _CACHE_BYTES // key_bytes, ["max", "kv_len", 1]]]
    counter = (_integers("work_counter", "zeroed_scratch", 1),) * plan.persistent
    return Pass(
        entry="attention",
        threads=plan.threads,
        count="work_count",
        sizes={
            "all_heads": _product(array_batch(spec), "heads"),
            "work_count": ["*", "all_heads", "q_tiles"],
            "head_groups": [
                "ceil_div",
                "all_heads",
                _product(cached_kv_heads, spec.q_heads_per_kv),
            ],
            "group_heads": ["ceil_div", "all_heads", ["max", "head_groups", 1]],
        },
        reads=reads,
        writes=(*_results(spec), *("work_counter",) * plan.persistent),
        scratch=counter,
        dynamic_shared=plan.shared_bytes * plan.dynamic_shared,
        persistent=plan.persistent,
        tensor_map_rows={
            key_array(plan) if name == "k" else name: rows
            for name, rows in plan.tensor_map_rows.items()
        },
    )


def _decode(spec: Spec, plan: Plan, split: Split, reads: tuple[str, ...]) -> list[Pass]:
    quads = ceil_div(value_dim(spec), 4)
    part_words = split.most_parts * 4 * (1 + quads)
    head_blocks = ceil_div(spec.q_heads_per_kv, split.block_heads)
    items: Formula = ["max", "split_items", 1]
    # Splits beyond those that fill the device let one long sequence spread among short ones. But
    # each costs scratch memory, and a block that may only find that it is not needed.
    for_length: Formula = [
        "*",
        ["ceil_div", "kv_len", ["*", split.split_keys, "filling_splits"]],
        "filling_splits",
    ]
    affordable: list[Formula] = [
        ["max", "filling_splits", ["min", _MOST_SPLITS, ["//", _MOST_SPLIT_BLOCKS, items]]],
        ["//", _PARTIAL_BYTES // (4 * part_words), ["max", "all_rows", 1]],
        ["ceil_div", "kv_len", plan.tile_kv],
    ]
    shape = ["all_rows", "splits", part_words]
    attention = Pass(
        entry="attention",
        threads=plan.threads,
        count="work_count",
        sizes={
            "all_rows": _product(array_batch(spec), "heads", "q_len"),
            "split_items": _product(array_batch(spec), kv_heads(spec), head_blocks, "q_tiles"),
            "filling_splits": [
                "max",
                1,
                ["min", _MOST_SPLITS, ["//", split.filling_blocks, items]],
            ],
            "splits": ["max", 1, ["min", for_length, *affordable]],
            "work_count": ["*", "split_items", "splits"],
        },
        reads=reads,
        writes=("partials",),
        scratch=({"name": "partials", "role": "scratch", "dtype": "float32", "shape": shape},),
        dynamic_shared=plan.shared_bytes * plan.dynamic_shared,
    )
    merge = Pass(
        entry="merge",
        threads=SMALL_PASS_THREADS,
        count="merge_count",
        sizes={
            # Few rows have many parts each.
            "merge_lanes": ["if", ["<=", "all_rows", 256], 16, 4],
            "merge_blocks": ["ceil_div", ["*", quads, "merge_lanes"], SMALL_PASS_THREADS],
            "merge_count": ["*", "all_rows", "merge_blocks"],
        },
        reads=("partials",),
        writes=_results(spec),
    )
    return [attention, merge]


def _results(spec: Spec) -> tuple[str, ...]:
    return ("out", "lse") if "lse" in spec.takes else ("out",)


def _summary(spec: Spec, plan: Plan) -> Pass:
    """Sorts tiles into hidden, partial and full where bounds cannot.

    It writes one word for every 16 key tiles of a query tile: bit `i` says that tile `i` shows some
    pair, and bit `16 + i` that it hides some. Sequences and heads that share a mask share words.
    """
    function = traced_functions(spec).get("mask_mod")
    reads = function.node.reads if function else frozenset()

    def copies(differs: bool, size: Formula, axis: int) -> Formula:
        if differs or size == 1:
            return size
        return ["min", f"mask_size{axis}", size] if "mask" in spec.takes else 1

    lengths_differ = not {"q_lens", "kv_lens", "q_offset"}.isdisjoint(spec.takes)
    return Pass(
        entry="summarise_mask",
        threads=summary_threads(plan),
        count="summary_count",
        sizes={
            "summary_batch": copies("b" in reads or lengths_differ, array_batch(spec), 0),
            "summary_heads": copies("h" in reads, "heads", 1),
            "summary_words": ["ceil_div", "kv_len", TILES_PER_WORD * plan.tile_kv],
            "summary_count": ["*", "summary_batch", "summary_heads", "q_tiles", "summary_words"],
        },
        writes=("summary",),
        scratch=(_integers("summary", "scratch", "summary_count"),),
    )


def _list_switch(spec: Spec) -> Pass:
    """Finds whether any position of the call asks for LongRoPE's long list."""
    return Pass(
        entry="choose_rope_list",
        threads=SMALL_PASS_THREADS,
        count="switch_count",
        sizes={"switch_count": _product(array_batch(spec), "q_tiles")},
        writes=("rope_is_long",),
        scratch=(_integers("rope_is_long", "zeroed_scratch", 1),),
    )


def _key_rotation(spec: Spec, plan: Plan, flag: tuple[str, ...]) -> Pass:
    """Rotates each key once, where the attention pass would do it once for every query tile."""
    # WGSL writes four elements at a time.
    width = 4 * ceil_div(spec.head_dim, 4)
    strides = [f"rotated_k_{axis}_stride" for axis in ("batch", "head", "row")]
    rotated = {
        "name": "rotated_k",
        "role": "scratch",
        "dtype": spec.dtype,
        "shape": [array_batch(spec), kv_heads(spec), "kv_len", width],
        "strides": [*strides, 1],
        "alignment": 16,
    }
    return Pass(
        entry="rotate_keys",
        threads=SMALL_PASS_THREADS,
        count="rotation_count",
        sizes={
            strides[2]: width,
            strides[1]: ["*", "kv_len", width],
            strides[0]: ["*", kv_heads(spec), strides[1]],
            "key_blocks": ["ceil_div", "kv_len", PREPASS_KEYS],
            "rotation_count": _product(array_batch(spec), kv_heads(spec), "key_blocks"),
        },
        reads=("k", *flag),
        writes=("rotated_k",),
        scratch=(rotated,),
    )


def _integers(name: str, role: str, count: Formula) -> Record:
    return {"name": name, "role": role, "dtype": "int32", "shape": [count]}


def _product(*factors: Formula) -> Formula:
    needed = [factor for factor in factors if factor != 1] or [1]
    return needed[0] if len(needed) == 1 else ["*", *needed]
