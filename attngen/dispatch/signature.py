"""All that a call's checks and its plan depend on, read as quickly as it can be."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from attngen.base.arrays import DeviceArray, tangents_may_exist
from attngen.expr.captures import SCALARS, MayChange, frozen
from attngen.expr.trace import Traced
from attngen.program.arch import PRESETS
from attngen.program.schedule import Schedule
from attngen.spec.operands import user_table_name
from attngen.spec.rope import Rope

Handles = dict[str, Any]
# The settings; each array's shape and strides in turn (CuPy's count bytes); in the same order its
# `View.handle`; and the stamps of the values that the host knows.
Signature = tuple[tuple[Any, ...], tuple[Any, ...], Handles, tuple[int, ...]]
_VALUES = SCALARS | {Rope, Schedule, Traced}
_NESTED = frozenset({"inputs", "rope_tables"})
# Code for each kind of array `$`: its `View.handle`, which is then `@`, its settings and geometry.
# No kernel asks for an alignment of more than 16.
_TENSOR = "$.data_ptr()", "$.dtype, $.get_device(), @ % 16", "$.shape, $.stride()"
_CUPY = "$.data.ptr", "$.dtype, $.data.device_id, @ % 16", "$.shape, $.strides"
_OURS = "(v$ := $._view).handle", "v$.dtype, v$.device, not v$.known", "v$.shape, v$.strides"
_UNFIT = "not $.is_cuda or $.is_neg() or ($.requires_grad and torch.is_grad_enabled())"
# For the names of a call's arguments, a reader for each set of types that they have had.
_readers: dict[tuple[Any, ...], list[Callable[[Any], Any]]] = {}
_MOST_NAMES, _MOST_TYPES = 512, 32


def signature_of(arguments: Mapping[Any, Any]) -> Signature | None:
    """None if the call holds something that could change unseen, such as a host array."""
    if not _NESTED.isdisjoint(arguments):
        arguments = _flattened(arguments)
    try:
        for read in (known := _readers.get(names := tuple(arguments), [])):
            if (signature := read(arguments)) is not False:
                return signature  # type: ignore[no-any-return]
    except (MayChange, RuntimeError):  # Sparse and nested tensors have no strides to read.
        return None
    if len(_readers) >= _MOST_NAMES:
        _readers.clear()
    _readers[names] = [_reader(arguments), *known][:_MOST_TYPES]
    return signature_of(arguments)


def _reader(arguments: Mapping[Any, Any]) -> Any:
    """A function without loops, which take longer. It gives False for arguments of other types."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    arrays = {DeviceArray: _OURS, getattr(cupy, "ndarray", None): _CUPY}
    arrays |= dict.fromkeys((torch.Tensor, torch.nn.Parameter) if torch else (), _TENSOR)
    scope = {"form": object(), "torch": torch, "arches": (None, *PRESETS), "frozen": frozen}
    variables = {name: f"x{n}" for n, name in enumerate(arguments)}
    lines = [f"[{', '.join(variables.values())}] = arguments.values()"]
    lines += [f"if type({x}) is not t{x}: return False" for x in variables.values()]
    settings, geometry, handles, stamps = "form, ", "", "", "()"
    for name, x in variables.items():
        kind = scope[f"t{x}"] = type(arguments[name])
        if kind in _VALUES:
            settings += f"{x}, "
        elif code := arrays.get(kind):
            handle, own, layout = (part.replace("$", x).replace("@", f"h{x}") for part in code)
            lines += [f"if {_UNFIT.replace('$', x)}: return None"] * (code is _TENSOR)
            lines.append(f"h{x} = {handle}")
            settings, geometry = f"{settings}{own}, ", f"{geometry}{layout}, "
            scope[f"n{x}"] = name if isinstance(name, str) else name[0]
            handles += f"n{x}: h{x}, "
            stamps += f" + ((v{x}.known.stamp,) if v{x}.known else ())" * (code is _OURS)
        elif name in ("mask_mod", "score_mod", "window"):
            settings += f"frozen({x}), "
        else:
            lines.append("return None")
    if "cu_seqlens_q" in variables and "cu_seqlens_kv" in variables:
        settings += f"{variables['cu_seqlens_q']} is {variables['cu_seqlens_kv']}"
    if "arch" in variables:  # A file may change.
        lines.append(f"if {variables['arch']} not in arches: return None")
    lines.append("if tangents_may_exist(): return None")
    lines.append(f"return ({settings}), ({geometry}), {{{handles}}}, {stamps}")
    scope["tangents_may_exist"] = tangents_may_exist
    exec("\n ".join(["def read(arguments):", *lines]), scope)
    return scope["read"]


def _flattened(arguments: Mapping[str, Any]) -> dict[Any, Any]:
    """Each table goes under a pair that begins with its name, which no keyword can be."""
    flat: dict[Any, Any] = {**arguments}
    if type(inputs := flat.get("inputs")) is dict:
        flat["inputs"] = flat["inputs", "flattened"] = None
        for key, table in inputs.items():
            flat[user_table_name(key), key] = table
    if type(tables := flat.get("rope_tables", ())) in (tuple, list) and len(tables) == 2:
        flat |= {"rope_tables": None, ("rope_cos", 0): tables[0], ("rope_sin", 1): tables[1]}
    return flat
