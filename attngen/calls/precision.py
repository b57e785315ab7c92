"""Refuse a table whose values would not survive the 32 bits in which kernels compute."""

import weakref
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from attngen.base.arrays import Array, View, narrowed, to_host
from attngen.base.errors import InputError
from attngen.expr.lookups import Precision, precision_needs
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import user_table_name

# The rounding that a table may suffer: this much, or this share of its spread if that is less.
_HARMLESS = 2.0**-14
# Larger values stand for infinity.
_LARGEST = 1e20
_WIDE_INTEGERS = ("int64", "uint32", "uint64")
_read_once: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@lru_cache(maxsize=256)
def _needs(spec: Spec) -> Precision:
    return precision_needs(*(function.node for function in traced_functions(spec).values()))


def check_precision(spec: Spec, tables: Mapping[str, View]) -> None:
    """For the tables whose values the host has."""
    for name in _needs(spec).magnified if tables else ():
        if (values := tables[name].values) is not None:
            _check_rounding(spec, name, values)


def guard_wide_tables(spec: Spec, arrays: Mapping[str, View], memory: Any) -> None:
    """For 64-bit CuPy and torch tables. Each is read back once, and then watched on its device."""
    for name in spec.inputs:
        view = arrays[user_table_name(name)]
        is_rounded = view.dtype == "float64" and name in _needs(spec).magnified
        if view.values is not None or not (is_rounded or view.dtype in _WIDE_INTEGERS):
            continue
        if memory.is_capturing or was_read(view.data):
            with memory.computing():
                is_lost = _is_lost(view)
            memory.report_if(is_lost, "NARROWED_TABLE")
            continue
        narrowed(f"inputs[{name!r}]", values := to_host(view))
        if name in _needs(spec).magnified:
            _check_rounding(spec, name, values)
        _read_once[id(view.data)] = view.data


def was_read(table: Any) -> bool:
    return _read_once.get(id(table)) is table


def _is_lost(view: View) -> Any:
    x = view.data.double() if view.home == "torch" else view.data.astype(np.float64)
    if view.dtype in _WIDE_INTEGERS:
        return (abs(x + 0.5) > 2**31).any()
    rounded = x.float() if view.home == "torch" else x.astype(np.float32)
    return ((abs(rounded - x) > _HARMLESS) & (abs(x) < _LARGEST)).any()


def _check_rounding(spec: Spec, name: str, table: Array) -> None:
    if table.dtype.itemsize < 4 or table.dtype == np.float32:
        return
    values = table[np.abs(table) < _LARGEST].astype(np.float64)
    rounded = values.astype(np.float32)
    error = np.abs(rounded - values).max(initial=0)
    if error and (
        error > _HARMLESS * min(np.ptp(values) or 1, 1)
        or (name in _needs(spec).ordered and np.unique(rounded).size < np.unique(values).size)
    ):
        raise InputError(
            f"inputs[{name!r}] holds {table.dtype} values up to {np.abs(values).max():.12g}. "
            f"Kernels have 32-bit floats, which move them by up to {error:.3g}, and the function "
            "subtracts, compares or rounds them. Subtract a common origin first, or use integers "
            "throughout. If the rounding does no harm, pass the table as float32."
        )
