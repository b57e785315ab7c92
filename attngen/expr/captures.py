"""Tell, without tracing it again, that a function still computes what it did."""

import dis
import math
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from attngen.expr.trace import Traced

SCALARS = frozenset({bool, int, float, str, type(None)})
_DEEPEST = 8
_LOOKS_FURTHER = {"eval", "exec", "globals", "open", "vars", "__import__"}


class MayChange(Exception):
    """A value could change unseen, as a list or a host array can."""


def frozen(value: Any, depth: int = 0) -> Any:
    """A key for all that `value` is and captures. Raises MayChange if there is no sure one."""
    kind = type(value)
    if kind is float:
        return value.hex()  # Tells 0.0 from -0.0.
    if kind in SCALARS or kind is Traced or kind is np.ufunc:
        return kind, value
    if kind is ModuleType and (value is np or value is math or _is_ours(value.__name__)):
        return value
    if kind is tuple:
        return tuple([frozen(item, depth) for item in value])
    if kind is not FunctionType or depth > _DEEPEST:
        raise MayChange
    try:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A cell that is not yet filled.
        raise MayChange from None
    captured += (value.__defaults__, *(value.__kwdefaults__ or {}).items())
    scope = value.__globals__
    # attngen's own functions read only globals that never change.
    if not _is_ours(scope.get("__name__", "")):
        if value.__dict__ or (names := _global_names(value.__code__)) is None:
            raise MayChange
        captured += map(scope.get, names)
    return value.__code__, frozen(tuple(captured), depth + 1)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "attngen"


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if the code can reach values in some other way."""
    names = []
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" or isinstance(step.argval, CodeType):
            return None
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(step.argval)
    return tuple(names) if _LOOKS_FURTHER.isdisjoint(names) else None
