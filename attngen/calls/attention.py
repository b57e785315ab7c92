"""Read and check the arguments of attention, before anything is launched."""

import numbers
from collections.abc import Mapping
from typing import Any

from attngen.base import checks
from attngen.base.arrays import View, view_of, without_repeats
from attngen.base.errors import InputError
from attngen.calls.array_checks import (
    check_shape,
    narrowed_view,
    side_array,
    writable,
)
from attngen.calls.call import Call, read_side_arrays
from attngen.spec import LAYOUTS
from attngen.spec.operands import ARRAY_KEYWORDS, MAX_LENGTH, user_table_name

_BUT_OFFSETS = tuple(name for name in ARRAY_KEYWORDS if name != "q_offset")


def read_call(q: Any, k: Any, v: Any, layout: str, options: Mapping[str, Any]) -> Call:
    """`options` may hold more than the per-call keywords; None means absent."""
    arrays = {"q": view_of("q", q), "k": view_of("k", k), "v": view_of("v", v)}
    scale = options.get("scale")
    call = Call(
        arrays,
        {},
        None,
        layout,
        *_sizes(
            arrays["q"], arrays["k"], arrays["v"], layout, options.get("page_table") is not None
        ),
        scale=None if scale is None else checks.finite("scale", scale),
    )
    if (q_offset := options.get("q_offset")) is not None:
        call.q_offset = _read_offset(q_offset)
    is_array = call.q_offset == "array"
    read_side_arrays(call, options, ARRAY_KEYWORDS if is_array else _BUT_OFFSETS)
    if (inputs := options.get("inputs")) is not None:
        _read_inputs(call, inputs)
    if (out := options.get("out")) is not None:
        call.out = writable("out", out)
        check_shape("out", call.out, call.out_shape, "of q, with v's last axis,")
    return call


def _sizes(q: View, k: View, v: View, layout: str, paged: bool) -> tuple[int, int, int, int, int]:
    bhsd = checks.one_of("layout", layout, LAYOUTS) == "bhsd"
    heads, length = (-3, -2) if bhsd else (-2, -3)

    def mismatch(problem: str) -> InputError:
        axes = "heads, length" if bhsd else "length, heads"
        return InputError(
            f"{problem}; found q {q.shape}, k {k.shape} and v {v.shape}. "
            f'With layout="{layout}" the axes are [batch, {axes}, dim], and batch may be left out.'
        )

    if paged and not (len(q.shape) in (3, 4) and len(k.shape) == len(v.shape) == 4):
        raise mismatch("With a page_table, k and v are 4-D pools whose batch axis counts pages")
    if not paged and not 3 <= len(q.shape) == len(k.shape) == len(v.shape) <= 4:
        raise mismatch("q, k and v must all have 4 axes, or all have 3")
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v must share one dtype; found {q.dtype}, {k.dtype}, {v.dtype}.")
    if k.shape[:-1] != v.shape[:-1]:
        raise mismatch("k and v must agree in batch, heads and length")
    if q.shape[-1] != k.shape[-1]:
        raise mismatch("q and k must share one head_dim")
    if not paged and q.shape[:-3] != k.shape[:-3]:
        raise mismatch("q and k must share one batch size")
    q_heads, kv_heads = q.shape[heads], k.shape[heads]
    if q_heads != kv_heads and not (0 < kv_heads < q_heads and q_heads % kv_heads == 0):
        raise mismatch(f"The {q_heads} query heads must be a multiple of the {kv_heads} KV heads")
    batch = q.shape[0] if len(q.shape) == 4 else 1
    return batch, q_heads, kv_heads, q.shape[length], k.shape[length]


def _read_offset(q_offset: object) -> int | str:
    if isinstance(q_offset, str):
        if q_offset != "end":
            raise InputError(
                f'q_offset must be an integer, a [batch] array or "end"; found {q_offset!r}. '
                "To align queries with the first key, pass 0."
            )
        return q_offset
    if not isinstance(q_offset, numbers.Number):
        view = side_array("q_offset", q_offset, "int32")
        if view.home != "host" or view.shape:
            return "array"
        q_offset = int(view.data)
    return checks.integer("q_offset", q_offset, -MAX_LENGTH, MAX_LENGTH)


def _read_inputs(call: Call, inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map names to arrays; found {checks.shown(inputs)}.")
    for name, given in inputs.items():
        label = f"inputs[{name!r}]"
        whole = side_array(label, given, None)
        view, call.table_shapes[name] = narrowed_view(label, without_repeats(whole)), whole.shape
        if len(view.shape) > 4:
            raise InputError(f"{label} may have at most 4 axes; found {view.shape}.")
        if view.size == 0 and call.batch * call.heads * call.q_len * call.kv_len:
            raise InputError(f"{label} is empty, so no index into it is valid.")
        call.inputs[name] = call.arrays[user_table_name(name)] = view
