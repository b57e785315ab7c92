"""The launches of an attention kernel, with the scratch arrays and sizes that each brings."""

from attngen.compiler.families.base import Plan, cached_keys, ceil_div, gathers
from attngen.compiler.manifest.arrays import row_strides
from attngen.compiler.manifest.parts import Pass, array_batch, kv_heads, product, results, scratch
from attngen.compiler.passes.decode import cuda_decode, wgsl_decode
from attngen.compiler.passes.marking import marking
from attngen.compiler.passes.mixed import with_streams
from attngen.compiler.passes.ragged import scheduled
from attngen.compiler.passes.summary import summary_passes
from attngen.program.formula import Formula
from attngen.spec import Spec, value_dim
from attngen.spec.rope import switch_position

# A block's keys. In WGSL each thread pays for a copy of the constants, so it gets more.
PREPASS_KEYS = {"cuda": 32, "wgsl": 128}
# So many elements of q and out keep a warp waiting for longer than its block takes to start.
_WARP, _WORTH_A_BLOCK = 32, 2048


def passes_of(spec: Spec, plan: Plan, target: str) -> list[Pass]:
    marks = marking(spec, target, gathers=gathers(spec, plan))
    summary = summary_passes(spec, plan, target)
    switch = [_list_switch(spec)] if spec.rope and switch_position(spec.rope) else []
    flag = ("rope_is_long",) * len(switch)
    prepass = (
        [_key_rotation(spec, PREPASS_KEYS[target], flag)] if plan.k_rotation == "prepass" else []
    )
    reads = ("q", key_array(plan), *("v",) * (not spec.v_in_k), *("summary",) * bool(summary))
    reads += (*flag, *(name for launch in marks for name in launch.writes))
    opening = [*marks, *summary, *switch, *prepass]
    if plan.split is None:
        attention = _attention(spec, plan, target, reads)
        last = scheduled(spec, plan, plan.ragged, attention) if plan.ragged else [attention]
        if plan.mix and plan.stream:
            last = with_streams(spec, plan, plan.mix, plan.stream, attention)
        return [*opening, *last]
    decode = cuda_decode if target == "cuda" else wgsl_decode
    return [*opening, *decode(spec, plan, plan.split, reads)]


def key_array(plan: Plan) -> str:
    """The array from which the attention pass reads its keys."""
    return "rotated_k" if plan.k_rotation == "prepass" else "k"


def _attention(spec: Spec, plan: Plan, target: str, reads: tuple[str, ...]) -> Pass:
    counter = (scratch("work_counter", 1, role="counters"),) * plan.persistent
    return Pass(
        entry="attention",
        threads=plan.threads,
        count="work_count",
        sizes=_resident_sizes(spec, plan) if plan.residents else _tile_sizes(spec),
        reads=reads,
        writes=(*results(spec), *("work_counter",) * plan.persistent),
        scratch=counter,
        dynamic_shared=plan.shared_bytes if target == "cuda" else 0,
        persistent=plan.persistent,
        tensor_map_boxes={
            key_array(plan) if name == "k" else name: (rows, plan.panel_columns)
            for name, rows in plan.tensor_map_rows.items()
        },
    )


def _tile_sizes(spec: Spec) -> dict[str, Formula]:
    cached_kv_heads: Formula = ["max", 1, ["//", cached_keys(spec), ["max", "kv_len", 1]]]
    return {
        "all_heads": product(array_batch(spec), "heads"),
        "work_count": product(array_batch(spec), "heads", "q_tiles"),
        "head_groups": ["ceil_div", "all_heads", product(cached_kv_heads, spec.q_heads_per_kv)],
        "group_heads": ["ceil_div", "all_heads", ["max", "head_groups", 1]],
    }


def _resident_sizes(spec: Spec, plan: Plan) -> dict[str, Formula]:
    """The blocks of as many whole sequences as the device holds at once."""
    runs: Formula = ["ceil_div", "q_tiles", plan.run_tiles] if plan.run_tiles > 1 else "q_tiles"
    tiles = product("heads", runs)
    fitting: Formula = ["//", product(plan.residents, "multiprocessors"), ["max", tiles, 1]]
    if plan.threads == _WARP:
        # Such blocks are quick to start, and the device shares out many more evenly than a few.
        rows = ceil_div(_WORTH_A_BLOCK, spec.head_dim + value_dim(spec))
        fitting = ["if", ["<=", rows, "q_len"], "batch", fitting]
    return {
        "sequence_step": ["min", ["max", fitting, 1], "batch"],
        "work_count": ["*", "sequence_step", tiles],
    }


def _list_switch(spec: Spec) -> Pass:
    """Finds whether any position of the call asks for LongRoPE's long list."""
    return Pass(
        entry="choose_rope_list",
        count="switch_count",
        sizes={"switch_count": product(array_batch(spec), "q_tiles")},
        writes=("rope_is_long",),
        scratch=(scratch("rope_is_long", 1, role="zeroed_scratch"),),
    )


def _key_rotation(spec: Spec, block_keys: int, flag: tuple[str, ...]) -> Pass:
    """Rotates each key once, where the attention pass would do it once for every query tile."""
    # WGSL writes four elements at a time.
    width = 4 * ceil_div(spec.head_dim, 4)
    strides = row_strides("rotated_k")
    shape = array_batch(spec), kv_heads(spec), "kv_len", width
    rotated = scratch("rotated_k", *shape, dtype=spec.dtype)
    return Pass(
        entry="rotate_keys",
        count="rotation_count",
        sizes={
            strides[2]: width,
            strides[1]: ["*", "kv_len", width],
            strides[0]: ["*", kv_heads(spec), strides[1]],
            "key_runs": ["ceil_div", "kv_len", block_keys],
            "rotation_count": product(array_batch(spec), kv_heads(spec), "key_runs"),
        },
        reads=("k", *flag),
        writes=("rotated_k",),
        scratch=(rotated | {"strides": [*strides, 1], "alignment": 16},),
    )
