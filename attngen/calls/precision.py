"""Refuse a table whose values would not survive the 32 bits in which kernels compute."""

import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from attngen.base.arrays import Array, View, narrowed, own_values, to_host
from attngen.base.errors import InputError
from attngen.calls.call import Call
from attngen.calls.sequences import known_arrays, sequences
from attngen.expr.evaluate import evaluate
from attngen.expr.lookups import Precision, precision_needs
from attngen.expr.node import SCORE, rewrite, where
from attngen.expr.numbers import as_table
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import user_table_name
from attngen.spec.pairs import BIAS, ROW_OFFSET, shown_by

# The rounding that a value may suffer, and a row's weights may suffer in all.
_HARMLESS = 2.0**-12
# Larger values stand for infinity, and lower ones in a table that is added, for padding.
_LARGEST, _PADDING = 1e20, -1e3
_SAMPLED_PAIRS = 2**14
_WIDE_INTEGERS = ("int64", "uint32", "uint64")
_read_once: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@lru_cache(maxsize=256)
def _needs(spec: Spec) -> Precision:
    return precision_needs(*(function.node for function in traced_functions(spec).values()))


def check_precision(spec: Spec, call: Call, may_wait: Callable[[View], bool]) -> None:
    """A 64-bit CuPy or torch table is read back once, when the host `may_wait` for it."""
    for name, view in _tables(call).items():
        values, label = view.values, "bias" if name == BIAS.value else f"inputs[{name!r}]"
        if values is None and _is_wide(view) and not was_read(view.data) and may_wait(view):
            narrowed(label, values := to_host(view))
            if view.dtype == "float64" and _is_lost(view, name in _needs(spec).magnified):
                raise _too_precise(label, values)
        if values is not None and _is_spoilt(spec, call, name, values):
            raise _too_precise(label, values)
        if values is not None and view.values is None:
            _read_once[id(view.data)] = view.data


def watch_wide_tables(spec: Spec, arrays: Mapping[str, View], memory: Any) -> None:
    """Whatever is written to them after they were read back, only their device sees."""
    for name in (*spec.inputs, BIAS.value):
        view = arrays.get("bias" if name == BIAS.value else user_table_name(name))
        if view and view.values is None and _is_wide(view):
            with memory.computing():
                is_lost = _is_lost(view, name in _needs(spec).magnified)
            memory.report_if(is_lost, "NARROWED_TABLE")


def was_read(table: Any) -> bool:
    return _read_once.get(id(table)) is table


def _tables(call: Call) -> dict[str, View]:
    return call.inputs | ({BIAS.value: call.arrays["bias"]} if call.has("bias") else {})


def _is_wide(view: View) -> bool:
    return view.dtype == "float64" or view.dtype in _WIDE_INTEGERS


def _is_lost(view: View, is_magnified: bool) -> Any:
    x = view.data.double() if view.home == "torch" else view.data.astype(np.float64)
    if view.dtype in _WIDE_INTEGERS:
        return (abs(x + 0.5) > 2**31).any()
    rounded = x.float() if view.home == "torch" else x.astype(np.float32)
    counts = (x < _LARGEST) & (x > (-_LARGEST if is_magnified else _PADDING))
    return ((abs(rounded - x) > _HARMLESS) & counts).any()


def _is_spoilt(spec: Spec, call: Call, name: str, table: Array) -> bool:
    if table.dtype.itemsize < 4 or table.dtype == np.float32:
        return False
    values, needs = table[np.abs(table) < _LARGEST], _needs(spec)
    if not (error := np.abs(values.astype(np.float32) - values).max(initial=0)):
        return False
    if name in needs.magnified and error > _HARMLESS * min(np.ptp(values), 1):
        # A value that is far from all others, such as one for padding, may move further.
        values = np.unique(values).astype(np.float64)
        gaps = np.diff(values, prepend=-np.inf, append=np.inf)
        room = np.maximum(np.minimum(gaps[1:], gaps[:-1]), min(np.ptp(values), 1))
        if (np.abs(values.astype(np.float32) - values) > _HARMLESS * room).any():
            return True
    return (error > _HARMLESS or name in needs.stepped) and _moves_weights(spec, call)


def _moves_weights(spec: Spec, call: Call) -> bool:
    """Whether some rows' weights differ in float32, with every product of q and k taken as 0."""
    function, first = traced_functions(spec).get("score_mod"), BIAS if call.has("bias") else SCORE
    score = rewrite(function.node, lambda x: first if x is SCORE else x) if function else first
    score = where(shown_by(spec), score, -np.inf)
    given = {name: own_values(view) for name, view in _tables(call).items()}
    tables = {name: as_table(x, 4 * (name == BIAS.value)) for name, x in given.items()}
    moved = sampled = pairs = 0
    every = [x for x in sequences(call, known_arrays(call)) if x.q_len and x.kv_len]
    for x in every[:: -(-len(every) // 4) or 1]:
        count = min(max(_SAMPLED_PAIRS // x.kv_len, 8), x.q_len)
        rows = np.linspace(x.q_len - 1, 0, count).astype(int)[:, None]
        place = dict(
            b=x.b, h=rows % call.heads, q_idx=rows + x.q_offset, score=np.zeros((count, 1))
        )
        place |= {"kv_idx": np.arange(x.kv_len), ROW_OFFSET.value: x.q_offset}
        a, b = (_weights(evaluate(score, place, tables, kind)) for kind in (np.float64, np.float32))
        moved += int(np.count_nonzero(np.abs(a - b).sum(axis=-1) > 8 * _HARMLESS))
        sampled, pairs = sampled + count, pairs + count * x.kv_len
    # Among many pairs, one may fall on a threshold by chance.
    return moved > (sampled >= 8 and 2 * pairs > _SAMPLED_PAIRS)


def _weights(scores: Array) -> Array:
    scores = np.atleast_2d(np.asarray(scores, np.float64)).clip(-_LARGEST, _LARGEST)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _too_precise(label: str, table: Array) -> InputError:
    return InputError(
        f"{label} holds {table.dtype} values up to {np.abs(table[np.isfinite(table)]).max():.12g}, "
        "and rounding them to the 32-bit floats of kernels would change the result. Subtract a "
        "common origin first, or use integers throughout. If the rounding does no harm, pass the "
        "table as float32."
    )
