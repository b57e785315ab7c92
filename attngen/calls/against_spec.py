"""Between a call and a spec: derive one from the other, or check that they agree."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from attngen.base import checks, dtypes
from attngen.base.arrays import integer_limits
from attngen.base.errors import InputError, UnsupportedError
from attngen.calls.array_checks import check_rope_tables
from attngen.calls.call import Call
from attngen.calls.coverage import check_coverage
from attngen.calls.key_blocks import check_key_blocks
from attngen.calls.sequences import host_positions, positions_end
from attngen.expr.captures import MayChange, frozen
from attngen.expr.node import Node, walk
from attngen.expr.ranges import Range, fits, integer_ranges
from attngen.spec import Input, Spec, cache_type, traced_functions, value_dim
from attngen.spec.operands import MAX_LENGTH, TAKES, Axes, axes_of, user_table_name
from attngen.spec.rope import check_length, length_limit, rotated_width

SPEC_KEYWORDS = (
    "layout",
    "causal",
    "window",
    "softcap",
    "mask_mod",
    "score_mod",
    "rope",
    "dropout",
    "block_size",
)
_BOUND_ARRAYS = tuple(name for name in TAKES if name != "lse")
_SETTLED: dict[str, Callable[[Any], Hashable]] = {
    **dict.fromkeys(("mask_mod", "score_mod", "window", "block_size"), frozen),
    "inputs": lambda inputs: tuple(inputs.items()),
}
_MOST_SPECS = 256
_specs: dict[Hashable, Spec] = {}


def spec_for(call: Call, options: Mapping[str, Any], *, lse: bool, dtype: str) -> Spec:
    """The spec that a keyword call describes. The scale is left out: it never recompiles."""
    given = {name: options[name] for name in SPEC_KEYWORDS if options.get(name) is not None}
    given |= {
        "head_dim": call.arrays["q"].shape[-1],
        "v_head_dim": call.v_head_dim,
        "kv_dtype": None if call.kv_dtype == "float64" else call.kv_dtype,
        "v_in_k": call.v_in_k,
        "bias_dtype": call.bias_dtype if call.bias_dtype in dtypes.KERNEL_DTYPES else None,
        "dtype": dtype,
        "q_heads_per_kv": call.heads // call.kv_heads if call.kv_heads else 1,
        "sinks": "sinks" in call.arrays,
        "takes": (*[name for name in _BOUND_ARRAYS if call.has(name)], *["lse"] * lse),
    }
    if call.inputs:
        if given.keys().isdisjoint(("mask_mod", "score_mod")):
            raise InputError(
                "inputs holds tables, but no mask_mod or score_mod is given to read them."
            )
        given["inputs"] = {name: Input(x.dtype, len(x.shape)) for name, x in call.inputs.items()}
    # A function is traced anew unless all that it can read is as it was.
    try:
        key = tuple((name, _SETTLED.get(name, _typed)(value)) for name, value in given.items())
        spec = _specs.get(key)
    except (MayChange, TypeError):  # Or an unhashable value, which Spec will name.
        return Spec(**given)
    if spec is None:
        if len(_specs) >= _MOST_SPECS:
            _specs.clear()
        spec = _specs[key] = Spec(**given)
    return spec


def _typed(value: object) -> Hashable:
    return type(value), value


def axes_in(spec: Spec, call: Call) -> dict[str, Axes]:
    tables = {user_table_name(name): ("",) * entry.rank for name, entry in spec.inputs.items()}
    ours = [name for name in (*call.arrays, "out", "lse") if name not in tables]
    return tables | {name: axes_of(name, spec.takes, spec.layout) for name in ours}


def is_plain(spec: Spec, call: Call) -> bool:
    """Whether a call at other lengths would have nothing to check but its shapes."""
    is_masked = "cu_seqlens_q" in spec.takes and not {"mask", "bias"}.isdisjoint(spec.takes)
    has_more = is_masked or spec.mask_mod or spec.score_mod or "rope_tables" in spec.takes
    has_more = has_more or length_limit(spec.rope) is not None
    return not has_more and not any(view.known for view in call.arrays.values())


def check_call(spec: Spec, call: Call) -> None:
    """Refuse a call that a kernel compiled for `spec` cannot take."""
    q = call.arrays["q"]
    found = (q.dtype, q.shape[-1], call.v_head_dim, call.heads)
    if found != (spec.dtype, spec.head_dim, value_dim(spec), call.kv_heads * spec.q_heads_per_kv):
        raise InputError(
            f"This kernel has dtype {spec.dtype}, head_dim {spec.head_dim}, v_head_dim "
            f"{value_dim(spec)} and q_heads_per_kv {spec.q_heads_per_kv}; the arrays have "
            f"{q.dtype}, {q.shape[-1]}, {call.v_head_dim} and {call.heads} query heads for "
            f"{call.kv_heads} KV heads. Compile a kernel for them."
        )
    if call.kv_dtype != cache_type(spec).name:
        raise InputError(
            f"This kernel takes k and v of the dtype {cache_type(spec).name}; found "
            f"{call.kv_dtype}. Compile a kernel with that kv_dtype."
        )
    for name in _BOUND_ARRAYS:
        if call.has(name) and name not in spec.takes:
            raise InputError(f"This kernel does not take {name}. Add {name!r} to its Spec's takes.")
        if name in spec.takes and not call.has(name) and name != "q_offset":
            raise InputError(f"This kernel takes {name}, which the call lacks. Pass it.")
    if spec.bias_dtype not in (None, call.bias_dtype) and call.arrays["bias"].size:
        raise InputError(
            f"This kernel takes a bias of the dtype {spec.bias_dtype}; found {call.bias_dtype}. "
            "Convert it, or compile a kernel with no bias_dtype, which takes any."
        )
    if spec.sinks != ("sinks" in call.arrays):
        raise InputError(
            "This kernel takes sinks, which the call lacks. Pass one logit for each query head."
            if spec.sinks
            else "This kernel does not take sinks. Compile it with sinks=True."
        )
    checks.known_keys("table", call.inputs, spec.inputs)
    for name, declared in spec.inputs.items():
        if (table := call.inputs.get(name)) is None:
            raise InputError(f"This kernel takes the table {name!r}, which `inputs` lacks.")
        if (dtypes.table_dtype(table.dtype), len(table.shape)) != (declared.dtype, declared.rank):
            raise InputError(
                f"inputs[{name!r}] must be {declared}; found {table.dtype} of shape {table.shape}."
            )


def check_values(spec: Spec, call: Call) -> None:
    """Refuse a call whose sizes or host values the spec's functions or tables cannot serve."""
    if length_limit(spec.rope):
        check_length(spec.rope, positions_end(call))
    if spec.block_size:
        check_key_blocks(spec.block_size, call)
    if spec.dropout:
        _check_seed(call)
    if spec.rope is not None and call.has("rope_tables"):
        used = list(host_positions(call, keys=spec.rope.rotate == "qk"))
        pairs = rotated_width(spec.rope, spec.head_dim) // 2
        check_rope_tables(call.arrays["rope_cos"], pairs, used)
    for role, function in traced_functions(spec).items():
        if "q_idx" in function.node.reads and _alignment_is_open(spec, call):
            raise InputError(
                f"{role} reads q_idx, and the queries and keys may differ in length. Say where "
                'the queries stand: q_offset=0 counts them from the first key, and q_offset="end" '
                "aligns the last query with the last key."
            )
        tables = {f"table {n}": x for n, view in call.inputs.items() if (x := integer_limits(view))}
        known = _variable_ranges(call) | tables
        if problem := _overflow(function.node, tuple(known.items())):
            raise UnsupportedError(f"For these sizes and tables, {role} {problem}")
    check_coverage(spec, call, _variable_ranges(call))


def _check_seed(call: Call) -> None:
    if (seed := call.arrays.get("seed")) is None:
        raise InputError(
            "dropout needs a seed. Pass a new one for each step and layer, and give the backward "
            "call that of its forward call."
        )
    if seed.dtype != "int32":
        raise InputError(f"A seed on a device must be int32; found {seed.dtype}.")


def _alignment_is_open(spec: Spec, call: Call) -> bool:
    if spec.causal or spec.window or call.q_offset is not None:
        return False
    arrays = call.arrays
    if "q_lens" in arrays or "kv_lens" in arrays:
        return True
    if "cu_seqlens_q" in arrays:
        if "cu_seqlens_kv" not in arrays:
            return True
        a, b = arrays["cu_seqlens_q"], arrays["cu_seqlens_kv"]
        if a.values is None or b.values is None:
            return a.data is not b.data
        return not np.array_equal(a.values, b.values)
    return call.q_len != call.kv_len


def _variable_ranges(call: Call) -> dict[str, Range]:
    offsets = call.arrays.get("q_offset")
    if isinstance(call.q_offset, int):
        q_idx = (call.q_offset, call.q_offset + call.q_len - 1)
    elif offsets is not None and (limits := integer_limits(offsets)):
        q_idx = (max(limits[0], -MAX_LENGTH), min(limits[1], MAX_LENGTH) + call.q_len - 1)
    elif call.arrays.keys().isdisjoint(("q_lens", "kv_lens", "q_offset", "cu_seqlens_q")):
        q_idx = (call.kv_len - call.q_len, call.kv_len - 1)
    else:
        q_idx = (-call.q_len, call.kv_len + (call.q_len if offsets else 0) - 1)
    sizes = {"b": call.batch, "h": call.heads, "kv_idx": call.kv_len}
    return {"q_idx": q_idx} | {name: (0, max(size - 1, 0)) for name, size in sizes.items()}


@lru_cache(maxsize=256)
def _overflow(root: Node, known: tuple[tuple[str, Range], ...]) -> str | None:
    ranges = integer_ranges(root, dict(known))
    for node in walk(root):
        if node in ranges and not fits(ranges[node]):
            return (
                f"could reach {max(ranges[node], key=abs)} in an integer `{node.op}`, which "
                "overflows 32 bits. Use floats there, with .astype(float), or reduce it with %."
            )
        if node.op == "pow" and ranges.get(node.args[1], (0, 0))[0] < 0:
            return "could raise an integer to a negative power. Make the base a float, as in 2.0."
    return None
