"""Read and check the arguments of one call, before anything is launched."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen import checks, dtypes
from attngen.arrays import View, host_view, narrowed, view_of, without_repeats
from attngen.errors import InputError
from attngen.lowering import MAX_LENGTH, user_table_name
from attngen.spec import LAYOUTS

SIDE_ARRAYS = (
    *("q_lens", "kv_lens", "mask", "bias", "sinks", "cu_seqlens_q", "cu_seqlens_kv"),
    *("q_positions", "kv_positions"),
)
PER_CALL = (*SIDE_ARRAYS, "rope_tables", "q_offset", "scale", "inputs", "out")

_KINDS = {"mask": "bool", "bias": "float32", "sinks": "float32"}
_KIND_FIXES = {
    "bool": "booleans, True where the key is visible. Pass an additive mask as `bias`",
    "float32": "floats",
    "int32": "integers",
}


@dataclass(slots=True)
class Call:
    arrays: dict[str, View]
    """The inputs, under the names that a manifest gives them."""
    inputs: dict[str, View]
    """The user's tables again, under the user's names."""
    out: View | None
    layout: str
    batch: int
    """For packed sequences, their number."""
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    scale: float | None
    q_offset: int | str | None
    """An integer, "end", "array", or None if it was not given."""

    def has(self, name: str) -> bool:
        """Whether the call brings what a spec's `takes` calls `name`."""
        return ("rope_cos" if name == "rope_tables" else name) in self.arrays

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:-1], self.arrays["v"].shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:-3], self.heads, self.q_len)


def read_call(q: Any, k: Any, v: Any, layout: str, options: Mapping[str, Any]) -> Call:
    """`options` may hold more than the per-call keywords; None means absent."""
    arrays = {"q": view_of("q", q), "k": view_of("k", k), "v": view_of("v", v)}
    scale = options.get("scale")
    call = Call(
        arrays,
        {},
        None,
        layout,
        *_sizes(arrays["q"], arrays["k"], arrays["v"], layout),
        scale=None if scale is None else checks.finite("scale", scale),
        q_offset=None,
    )
    for name in SIDE_ARRAYS:
        if (given := options.get(name)) is not None:
            arrays[name] = _side_array(name, given, _KINDS.get(name, "int32"))
    if (q_offset := options.get("q_offset")) is not None:
        _read_offset(call, q_offset)
    if len(arrays) > 3:
        _check_side_arrays(call)
    if (tables := options.get("rope_tables")) is not None:
        arrays |= read_rope_tables(tables)
    if (inputs := options.get("inputs")) is not None:
        _read_inputs(call, inputs)
    if (out := options.get("out")) is not None:
        call.out = _checked_out(call, out)
    return call


def _sizes(q: View, k: View, v: View, layout: str) -> tuple[int, int, int, int, int]:
    bhsd = checks.one_of("layout", layout, LAYOUTS) == "bhsd"
    heads, length = (-3, -2) if bhsd else (-2, -3)

    def mismatch(problem: str) -> InputError:
        axes = "heads, length" if bhsd else "length, heads"
        return InputError(
            f"{problem}; found q {q.shape}, k {k.shape} and v {v.shape}. "
            f'With layout="{layout}" the axes are [batch, {axes}, dim], and batch may be left out.'
        )

    if len(q.shape) not in (3, 4) or not len(q.shape) == len(k.shape) == len(v.shape):
        raise mismatch("q, k and v must all have 4 axes, or all have 3")
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v must share one dtype; found {q.dtype}, {k.dtype}, {v.dtype}.")
    if k.shape[:-1] != v.shape[:-1]:
        raise mismatch("k and v must agree in batch, heads and length")
    if q.shape[-1] != k.shape[-1]:
        raise mismatch("q and k must share one head_dim")
    if q.shape[:-3] != k.shape[:-3]:
        raise mismatch("q and k must share one batch size")
    q_heads, kv_heads = q.shape[heads], k.shape[heads]
    if q_heads != kv_heads and not (0 < kv_heads < q_heads and q_heads % kv_heads == 0):
        raise mismatch(f"The {q_heads} query heads must be a multiple of the {kv_heads} KV heads")
    batch = q.shape[0] if len(q.shape) == 4 else 1
    return batch, q_heads, kv_heads, q.shape[length], k.shape[length]


def _side_array(name: str, given: object, kind: str | None) -> View:
    view = view_of(name, given)
    found = dtypes.table_dtype(view.dtype)
    if kind and view.size == 0 and view.home == "host":
        return host_view(view.data.astype(kind))
    if found is None or (kind and found != kind):
        wanted = _KIND_FIXES[kind] if kind else "booleans, integers or floats"
        raise InputError(f"{name} has the type {view.dtype}, but must hold {wanted}.")
    # Arrays that may be broadcast are narrowed later, once their repeats are cut away.
    return view if name in ("mask", "bias") or kind is None else _narrowed(name, view)


def _narrowed(name: str, view: View) -> View:
    return host_view(narrowed(name, view.data)) if view.home == "host" else view


def _read_offset(call: Call, q_offset: object) -> None:
    if isinstance(q_offset, str):
        if q_offset != "end":
            raise InputError(
                f'q_offset must be an integer, a [batch] array or "end"; found {q_offset!r}. '
                "To align queries with the first key, pass 0."
            )
        call.q_offset = q_offset
    elif isinstance(q_offset, numbers.Number):
        call.q_offset = checks.integer("q_offset", q_offset, -MAX_LENGTH, MAX_LENGTH)
    else:
        view = _side_array("q_offset", q_offset, "int32")
        if view.home == "host" and not view.shape:
            _read_offset(call, int(view.data))
        else:
            call.arrays["q_offset"], call.q_offset = view, "array"


def _check_side_arrays(call: Call) -> None:
    arrays = call.arrays
    q_rows, kv_rows = _sequence_lengths(call)
    limits = {
        "q_lens": (0, call.q_len if q_rows is None else q_rows),
        "kv_lens": (0, call.kv_len if kv_rows is None else kv_rows),
        "q_offset": (-MAX_LENGTH, MAX_LENGTH),
    }
    for name, (low, high) in limits.items():
        if name in arrays:
            _check_shape(name, arrays[name], (call.batch,), "[batch]")
            _check_values(name, arrays[name], low, high)
    if "sinks" in arrays:
        _check_shape("sinks", arrays["sinks"], (call.heads,), "[query heads]")
    for name, length in (("q_positions", call.q_len), ("kv_positions", call.kv_len)):
        if name in arrays:
            check_positions(name, arrays[name], call.batch, length, "cu_seqlens_q" in arrays)
    for name in ("mask", "bias"):
        if name in arrays:
            _check_broadcast(name, arrays[name].shape, call, q_rows, kv_rows)
            arrays[name] = _narrowed(name, without_repeats(arrays[name]))


def _sequence_lengths(call: Call) -> tuple[Any, Any]:
    """For packed sequences, sets the batch size, and returns the lengths that the host knows."""
    offsets = [call.arrays.get(name) for name in ("cu_seqlens_q", "cu_seqlens_kv")]
    if offsets[0] is None and offsets[1] is None:
        return None, None
    if offsets[0] is None or offsets[1] is None:
        raise InputError("Packed sequences need both cu_seqlens_q and cu_seqlens_kv; found one.")
    if call.layout != "bshd" or len(call.arrays["q"].shape) != 3:
        raise InputError('Packed sequences are 3-D arrays [tokens, heads, dim] with layout="bshd".')
    if len(offsets[0].shape) != 1 or offsets[0].size < 2 or offsets[0].shape != offsets[1].shape:
        raise InputError(
            "cu_seqlens_q and cu_seqlens_kv must both have the shape [batch + 1], for a batch of "
            f"at least 1; found {offsets[0].shape} and {offsets[1].shape}."
        )
    call.batch = offsets[0].size - 1
    return (
        _lengths_between("cu_seqlens_q", offsets[0], call.q_len),
        _lengths_between("cu_seqlens_kv", offsets[1], call.kv_len),
    )


def _lengths_between(name: str, offsets: View, total: int) -> Any:
    if offsets.home != "host":
        return None
    lengths = np.diff(offsets.data.astype(np.int64))
    if offsets.data[0] != 0 or lengths.min() < 0 or offsets.data[-1] > total:
        raise InputError(
            f"{name} must start at 0, never decrease, and end within the {total} tokens; "
            f"found {checks.shown(offsets.data.tolist())}."
        )
    return lengths


def _check_shape(name: str, view: View, shape: tuple[int, ...], meaning: str) -> None:
    if view.shape != shape:
        raise InputError(f"{name} must have the shape {meaning} = {shape}; found {view.shape}.")


def _check_values(name: str, view: View, low: int, high: Any) -> None:
    if view.home == "host" and (wrong := (view.data < low) | (view.data > high)).any():
        index = int(wrong.argmax())
        limit = np.broadcast_to(high, view.shape)[index]
        raise InputError(
            f"{name}[{index}] must be from {low} to {limit}; found {view.data[index]}."
        )


def _check_broadcast(name: str, shape: tuple[int, ...], call: Call, *rows: Any) -> None:
    full = (call.batch, call.heads, call.q_len, call.kv_len)
    least = list(full)
    if "cu_seqlens_q" in call.arrays:
        # Indices restart in each sequence, so the array need only cover the longest.
        least[2:] = [1 if lengths is None else lengths.max() for lengths in rows]
    sizes = zip(shape[::-1], least[::-1], full[::-1], strict=False)
    if len(shape) > 4 or not all(size == 1 or low <= size <= high for size, low, high in sizes):
        raise InputError(
            f"{name} must broadcast to [batch, heads, q_len, kv_len] = {full}; found {shape}."
        )


def check_positions(name: str, view: View, batch: int, length: int, packed: bool) -> None:
    if view.shape not in ((length,), (1, length), (1 if packed else batch, length)):
        wanted = (
            f"[tokens] = ({length},)"
            if packed
            else f"[length] or [batch, length] = {batch, length}"
        )
        raise InputError(f"{name} must have the shape {wanted}; found {view.shape}.")


def read_rope_tables(tables: object) -> dict[str, View]:
    if not isinstance(tables, tuple | list) or len(tables) != 2:
        raise InputError(f"rope_tables must be a pair (cos, sin); found {checks.shown(tables)}.")
    cos, sin = (_side_array("rope_tables", table, "float32") for table in tables)
    if len(cos.shape) != 2 or cos.shape != sin.shape or not cos.size:
        raise InputError(
            "rope_tables must both have the shape [positions, dim / 2], and not be empty; found "
            f"{cos.shape} and {sin.shape}."
        )
    return {"rope_cos": cos, "rope_sin": sin}


def _read_inputs(call: Call, inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map names to arrays; found {checks.shown(inputs)}.")
    for name, given in inputs.items():
        label = f"inputs[{name!r}]"
        view = _narrowed(label, without_repeats(_side_array(label, given, None)))
        if len(view.shape) > 4:
            raise InputError(f"{label} may have at most 4 axes; found {view.shape}.")
        if view.size == 0 and call.batch * call.heads * call.q_len * call.kv_len:
            raise InputError(f"{label} is empty, so no index into it is valid.")
        call.inputs[name] = call.arrays[user_table_name(name)] = view


def _checked_out(call: Call, out: object) -> View:
    view = view_of("out", out)
    _check_shape("out", view, call.out_shape, "of q, with v's last axis,")
    host = view.home == "host"
    if isinstance(out, list | tuple) or (host and not view.data.flags.writeable):
        raise InputError("out must be an array that can be written to.")
    if view.size and without_repeats(view).shape != view.shape:
        raise InputError("out is a broadcast view, so its elements would overwrite each other.")
    return view
