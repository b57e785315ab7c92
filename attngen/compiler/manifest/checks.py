"""A manifest's `checks`. A call that fails one runs without a fault, and gives wrong numbers.

They are no `preconditions`, since Python, which evaluates those, checks a call more closely.
"""

from collections.abc import Iterator

from attngen.compiler.manifest.arrays import shape_of
from attngen.compiler.manifest.checks_tables import NO_PAIRS, Condition, not_by_token, table_checks
from attngen.compiler.manifest.overflow import SHIFT, integers_fit
from attngen.compiler.manifest.parts import array_batch, kv_heads
from attngen.program import Record
from attngen.program.formula import Formula, as_text
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import MAX_LENGTH, OPERANDS, SCALES, axes_of
from attngen.spec.rope import Rope, length_limit, rotated_width


def call_checks(spec: Spec, arrays: dict[str, Record], *, attends: bool) -> list[Condition]:
    found: list[Condition] = []
    if attends:
        found.append((["<=", SHIFT, MAX_LENGTH], f"q_offset must be within {MAX_LENGTH} of 0"))
    # The page table's go first, since they say what kv_len must be.
    for name in sorted(arrays, key=lambda name: name != "page_table"):
        found += _array_conditions(spec, name, arrays[name]["shape"])
    if spec.rope and "rope_cos" in arrays:
        found += _rope_conditions(spec, spec.rope, attends=attends)
    if limit := length_limit(spec.rope):
        queries_end = ["if", "align_end", 0, ["+", "q_shift", "q_len"]] if attends else 0
        message = f"kv_len and each query's position must be within dynamic RoPE's {limit}"
        found.append((["<=", ["max", "kv_len", queries_end], limit], message))
    found += [*_function_conditions(spec), *table_checks(spec, arrays), *_gradient_shapes(arrays)]
    return list({repr(condition): condition for condition in found}.values())


def _array_conditions(spec: Spec, name: str, shape: list[Formula]) -> Iterator[Condition]:
    if name == "page_table":
        yield ["<=", 1, ["min", "pages", "page_size"]], "pages and page_size must be at least 1"
        is_whole: Formula = ["==", ["%", "kv_len", "page_size"], 0]
        yield is_whole, "kv_len must be the width of page_table times page_size"
    elif name == "cu_seqlens_q":
        yield ["<=", 1, "batch"], "batch must count at least one packed sequence"
    elif name == "key_blocks" and spec.block_size:
        yield _list_condition(spec, shape, spec.block_size[0])
    elif name.startswith("in_") and shape:
        yield ["max", NO_PAIRS, ["min", 1, *shape]], f"{name} must not be empty"
    elif name in SCALES:
        whole = shape_of(spec, axes_of(name, spec.takes, spec.layout))
        fits = (["max", ["==", x, 1], ["==", x, n]] for x, n in zip(shape, whole, strict=True))
        yield ["min", *fits], f"{name} must broadcast to [{', '.join(map(as_text, whole))}]"
    elif (operand := OPERANDS.get(name)) and operand.broadcasts:
        axes = [1 if axis == "one" else axis for axis in axes_of(name, spec.takes)]
        rules: list[Formula] = []
        for size, axis in zip(shape, axes, strict=True):
            is_packed = f"cu_seqlens_{str(axis).removesuffix('_len')}" in spec.takes
            if is_packed and not operand.by_token:
                # Indices restart in each packed sequence, and only the device knows the longest.
                rules.append(["<=", ["min", 1, axis], size])
                yield not_by_token(name, size, axis, shape[0])
            else:
                may_be_one = ["==", size, 1] if axis in operand.broadcasts else 0
                rules.append(["max", may_be_one, ["==", size, axis]])
        form = "broadcast to" if operand.broadcasts == operand.axes else "have the shape"
        holds: Formula = ["min", *rules] if rules[1:] else rules[0]
        yield holds, f"{name} must {form} [{', '.join(map(str, axes))}]"


def _gradient_shapes(arrays: dict[str, Record]) -> Iterator[Condition]:
    for name, table in arrays.items():
        if name.startswith(("bias", "in_")) and (gradient := arrays.get(f"grad_{name}")):
            for axis, pair in enumerate(zip(gradient["shape"], table["shape"], strict=True)):
                yield ["==", *pair], f"{pair[0]} must be the size of axis {axis} of {name}"


def _list_condition(spec: Spec, shape: list[Formula], rows: int) -> Condition:
    batch, lists = array_batch(spec), ["ceil_div", "q_len", rows]
    allowed: list[list[Formula]] = [[1, batch], [1, kv_heads(spec), "heads"], [lists]]
    rules = (["max", 0, *(["==", shape[a], x] for x in sizes)] for a, sizes in enumerate(allowed))
    axes = f"1 or {batch}, 1 or heads or KV heads, q_len / {rows} rounded up, n"
    return ["min", *rules], f"key_blocks must have the shape [{axes}]"


def _rope_conditions(spec: Spec, rope: Rope, *, attends: bool) -> Iterator[Condition]:
    pairs, rows = rotated_width(rope, spec.head_dim) // 2, "rope_cos_size0"
    widths = [["==", f"rope_{name}_size1", pairs] for name in ("cos", "sin")]
    holds = ["min", ["<=", 1, rows], ["==", "rope_sin_size0", rows], *widths]
    yield holds, f"rope_cos and rope_sin must both have the shape [positions, {pairs}]"
    if not attends:
        return
    # Where an array gives positions or lengths, only the device knows which rows are read.
    keys_vary = not {"kv_lens", "cu_seqlens_kv"}.isdisjoint(spec.takes)
    holds_keys: Formula = ["<=", "kv_len", rows]
    if rope.rotate == "qk" and not keys_vary and "kv_positions" not in spec.takes:
        yield ["max", NO_PAIRS, holds_keys], "rope_cos and rope_sin must have kv_len rows or more"
    if {"q_positions", "q_lens", "q_offset", "cu_seqlens_q"}.isdisjoint(spec.takes):
        at_end: Formula = 1 if keys_vary else ["min", ["<=", "q_len", "kv_len"], holds_keys]
        shifted = ["min", ["<=", 0, "q_shift"], ["<=", ["+", "q_shift", "q_len"], rows]]
        rule: Formula = ["max", NO_PAIRS, ["if", "align_end", at_end, shifted]]
        yield rule, "rope_cos and rope_sin must have a row for the position of each query"


def _function_conditions(spec: Spec) -> Iterator[Condition]:
    functions, takes_offsets = traced_functions(spec), "q_offset" in spec.takes
    lengths_vary = not {"q_lens", "kv_lens", "cu_seqlens_q"}.isdisjoint(spec.takes)
    is_placed = spec.causal or spec.window or takes_offsets
    if not is_placed and any("q_idx" in function.node.reads for function in functions.values()):
        yield (
            ["max", "offset_is_given", 0 if lengths_vary else ["==", "q_len", "kv_len"]],
            "a function reads q_idx and the lengths may differ, so q_offset must say where the "
            "queries stand: 0 at the first key, or at the end",
        )
    for role, function in functions.items():
        holds = integers_fit(function.node, lengths_vary=lengths_vary, takes_offsets=takes_offsets)
        if holds:
            risk = f"an integer in {role} could leave 32 bits (floats there would not)"
            yield ["max", NO_PAIRS, holds], f"the sizes must be smaller, or {risk}"
