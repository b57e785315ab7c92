"""All that a call's checks and its plan depend on, read as quickly as it can be."""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from attngen.base.arrays import DeviceArray, tangents_may_exist
from attngen.expr.captures import SCALARS, MayChange, frozen
from attngen.expr.trace import Traced
from attngen.program.arch import PRESETS
from attngen.program.schedule import Schedule
from attngen.spec.operands import user_table_name
from attngen.spec.rope import Rope

Handles = dict[str, Any]
# The settings, each array's shape and strides in turn, and in the same order its `View.handle`.
Signature = tuple[tuple[Any, ...], tuple[Any, ...], Handles]
# A handle, what counts among the settings, the shape and the strides.
_Reading = tuple[Any, Hashable, Any, Any]
# No kernel asks for more.
_ALIGNMENT = 16
_VALUES = SCALARS | {Rope, Schedule, Traced}


def signature_of(arguments: Mapping[str, Any]) -> Signature | None:
    """None if the call holds something that could change unseen, such as a host array."""
    if tangents_may_exist():
        return None
    settings: list[Any] = [*arguments]
    geometry: list[Any] = []
    handles: Handles = {}
    try:
        for name, value in arguments.items():
            kind = type(value)
            if reader := _readers.get(kind):
                handles[name], setting, shape, strides = reader(value)
                settings.append(setting)
                geometry += shape, strides
            elif kind in _VALUES and (name != "arch" or value is None or value in PRESETS):
                settings += kind, value
            elif name in ("mask_mod", "score_mod", "window"):
                settings.append(frozen(value))
            else:
                for member, array in _members(name, value):
                    handles[member], setting, shape, strides = _reader_of(type(array))(array)
                    settings += [setting] if member == name else [member, setting]
                    geometry += shape, strides
    except (MayChange, RuntimeError):  # Sparse and nested tensors have no strides to read.
        return None
    if "cu_seqlens_kv" in handles:
        settings.append(arguments.get("cu_seqlens_q") is arguments["cu_seqlens_kv"])
    return tuple(settings), tuple(geometry), handles


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    if name == "inputs" and type(value) is dict:
        return [(user_table_name(key), table) for key, table in value.items()]
    if name == "rope_tables" and type(value) in (tuple, list) and len(value) == 2:
        return [("rope_cos", value[0]), ("rope_sin", value[1])]
    return [(name, value)]


def _reader_of(kind: type) -> Callable[[Any], _Reading]:
    if kind not in _readers:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and kind in (torch.Tensor, torch.nn.Parameter):
            _readers[kind] = _read_tensor
        elif cupy and kind is cupy.ndarray:
            _readers[kind] = _read_cupy
        else:
            raise MayChange
    return _readers[kind]


def _read_tensor(x: Any) -> _Reading:
    if not x.is_cuda or x.is_neg() or (x.requires_grad and sys.modules["torch"].is_grad_enabled()):
        raise MayChange
    address = x.data_ptr()
    return address, (x.dtype, x.get_device(), address % _ALIGNMENT), x.shape, x.stride()


def _read_cupy(x: Any) -> _Reading:
    """Its strides count bytes."""
    memory = x.data
    return memory.ptr, (x.dtype, memory.device_id, memory.ptr % _ALIGNMENT), x.shape, x.strides


def _read_device_array(x: DeviceArray) -> _Reading:
    view = x._view
    stamp = view.known and view.known.stamp
    return view.handle, (view.dtype, view.device, stamp, None), view.shape, view.strides


_readers: dict[type, Callable[[Any], _Reading]] = {DeviceArray: _read_device_array}
