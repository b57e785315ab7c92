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
from attngen.calls.caches import read_cache_type, read_scales, row_elements, starts_rows_of
from attngen.calls.call import Call, read_side_arrays
from attngen.calls.key_blocks import read_key_blocks
from attngen.spec import LAYOUTS, MAX_HEAD_DIM, Spec, cache_type, turns_values
from attngen.spec.caches import CacheType
from attngen.spec.operands import ARRAY_KEYWORDS, MAX_LENGTH, SCALES, user_table_name
from attngen.spec.rope import as_rope

_SIDE_ARRAYS = tuple(name for name in ARRAY_KEYWORDS if name not in (*SCALES, "key_blocks"))
_BUT_OFFSETS = tuple(name for name in _SIDE_ARRAYS if name != "q_offset")


def read_call(q: Any, k: Any, v: Any, layout: str, options: Mapping[str, Any]) -> Call:
    """`options` may hold more than the per-call keywords; None means absent."""
    arrays = {"q": view_of("q", q), "k": view_of("k", k)}
    arrays |= {} if v is None else {"v": view_of("v", v)}
    kind = read_cache_type(arrays, [*arrays][1:], options.get("kv_dtype"))
    scale = options.get("scale")
    call = Call(
        arrays,
        {},
        None,
        layout,
        *_sizes(arrays, kind, layout, options.get("page_table") is not None),
        scale=None if scale is None else checks.finite("scale", scale),
        kv_dtype=kind.name,
        v_head_dim=_value_dim(arrays, kind, options.get("v_head_dim")),
        v_in_k=v is None,
    )
    read_scales(call, arrays["k"], options)
    if (q_offset := options.get("q_offset")) is not None:
        call.q_offset = _read_offset(q_offset)
    is_array = call.q_offset == "array"
    read_side_arrays(call, options, _SIDE_ARRAYS if is_array else _BUT_OFFSETS)
    if (lists := options.get("key_blocks")) is not None:
        read_key_blocks(call, lists)
    if (inputs := options.get("inputs")) is not None:
        _read_inputs(call, inputs)
    if (out := options.get("out")) is not None:
        call.out = writable("out", out)
        check_shape("out", call.out, call.out_shape, "of q, with v's last axis,")
    return call


def read_call_for(spec: Spec, q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> Call:
    """`read_call`, with what `spec` says of the arrays."""
    known = {"kv_dtype": cache_type(spec).name if spec.kv_dtype else None}
    if v is None and not spec.v_in_k:
        raise InputError("This kernel takes v. For v=None, compile it with v_in_k=True.")
    sizes = {"v_head_dim": spec.v_head_dim} if spec.v_in_k else {}
    call = read_call(q, k, v, spec.layout, {**options, **known, **sizes})
    if spec.v_in_k and v is not None:
        if not starts_rows_of(call.arrays["v"], call.arrays["k"]):
            raise InputError("This kernel reads its values from the columns of k. Pass v=None.")
        call.v_in_k = True
    return call


def notice_latent_view(call: Call, options: Mapping[str, Any]) -> None:
    """`k[..., :n]` stands for `v=None`, at the head sizes that only a latent cache has."""
    k, v = call.arrays["k"], call.arrays.get("v")
    if v is None or call.arrays["q"].shape[-1] <= MAX_HEAD_DIM or not starts_rows_of(v, k):
        return
    is_scaled = any(map(call.has, SCALES))
    call.v_in_k = not (is_scaled or turns_values(as_rope(options.get("rope")), call.v_head_dim))


def _value_dim(arrays: Mapping[str, View], kind: CacheType, given: object) -> int:
    if "v" not in arrays:
        if given is None:
            raise InputError(
                "v is None. If the values are the first columns of k, say how many with v_head_dim."
            )
        return checks.integer("v_head_dim", given, 1, MAX_HEAD_DIM)
    found = row_elements(kind, "v", arrays["v"])
    if given is not None and checks.integer("v_head_dim", given, 1) != found:
        raise InputError(f"v_head_dim is {given}, and the rows of v hold {found} elements.")
    return found


def _sizes(
    arrays: Mapping[str, View], kind: CacheType, layout: str, paged: bool
) -> tuple[int, int, int, int, int]:
    q, k, v = arrays["q"], arrays["k"], arrays.get("v", arrays["k"])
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
    if k.shape[:-1] != v.shape[:-1]:
        raise mismatch("k and v must agree in batch, heads and length")
    kind.require_whole_blocks("head_dim", q.shape[-1])
    if q.shape[-1] != row_elements(kind, "k", k):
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
        call.given_tables[name] = given
        call.inputs[name] = call.arrays[user_table_name(name)] = view
