"""All that a call's checks and its plan depend on, read as quickly as it can be."""

import sys
from collections.abc import Mapping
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
# No kernel asks for more.
_ALIGNMENT = 16
_NESTED = frozenset({"inputs", "rope_tables"})
_TENSOR, _CUPY, _OURS, _VALUE = "torch", "cupy", "ours", "value"
_kinds = {DeviceArray: _OURS, **dict.fromkeys((*SCALARS, Rope, Schedule, Traced), _VALUE)}


def signature_of(arguments: Mapping[str, Any]) -> Signature | None:
    """None if the call holds something that could change unseen, such as a host array."""
    settings: list[Any] = [*arguments]
    geometry: tuple[Any, ...] = ()
    handles: Handles = {}
    stamps: tuple[int, ...] = ()
    try:
        for name, x in (
            arguments.items() if _NESTED.isdisjoint(arguments) else _flattened(arguments, settings)
        ):
            # One function reads every kind of array, since a call for each would take longer.
            kind = _kinds.get(type(x)) or _kind_of(type(x))
            if kind is _VALUE:
                settings += type(x), x
            elif kind is _TENSOR:
                if not x.is_cuda or x.is_neg() or (x.requires_grad and _needs_gradients()):
                    return None
                address = handles[name] = x.data_ptr()
                settings += x.dtype, x.get_device(), address % _ALIGNMENT
                geometry += x.shape, x.stride()
            elif kind is _CUPY:
                memory = x.data
                address = handles[name] = memory.ptr
                settings += x.dtype, memory.device_id, address % _ALIGNMENT
                geometry += x.shape, x.strides
            elif kind is _OURS:
                view = x._view
                handles[name] = view.handle
                settings += view.dtype, view.device, view.known is None
                geometry += view.shape, view.strides
                stamps += (view.known.stamp,) if view.known else ()
            elif name in ("mask_mod", "score_mod", "window"):
                settings.append(frozen(x))
            else:
                return None
    except (MayChange, RuntimeError):  # Sparse and nested tensors have no strides to read.
        return None
    # A file may change.
    if tangents_may_exist() or ("arch" in arguments and arguments["arch"] not in (None, *PRESETS)):
        return None
    if "cu_seqlens_kv" in handles:
        settings.append(arguments.get("cu_seqlens_q") is arguments["cu_seqlens_kv"])
    return tuple(settings), geometry, handles, stamps


def _flattened(arguments: Mapping[str, Any], settings: list[Any]) -> list[tuple[str, Any]]:
    flat: list[tuple[str, Any]] = []
    for name, value in arguments.items():
        if name == "inputs" and type(value) is dict:
            flat += [(user_table_name(key), table) for key, table in value.items()]
            settings.append(tuple(value))
        elif name == "rope_tables" and type(value) in (tuple, list) and len(value) == 2:
            flat += zip(("rope_cos", "rope_sin"), value, strict=True)
        else:
            flat.append((name, value))
    return flat


def _kind_of(kind: type) -> str | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        _kinds[kind] = _TENSOR
    elif cupy and kind is cupy.ndarray:
        _kinds[kind] = _CUPY
    return _kinds.get(kind)


def _needs_gradients() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())
