"""Repeat a call without checking and planning it again.

A call's signature is all that its checks and its plan depend on. Two calls with one signature
differ only in where their arrays lie, so the second needs just an allocation and a launch.
"""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from attngen.base.arrays import DeviceArray, View, extent, tangents_may_exist
from attngen.expr.captures import SCALARS, MayChange, frozen
from attngen.expr.trace import Traced
from attngen.program.arch import PRESETS
from attngen.program.schedule import Schedule
from attngen.runtime.device import Device, Launch
from attngen.spec.operands import user_table_name
from attngen.spec.rope import Rope

Handles = dict[str, Any]
_MOST_REPLAYS = 512
# No kernel asks for more.
_ALIGNMENT = 16
_VALUES = SCALARS | {Rope, Schedule, Traced}


class Replay:
    """A launch, with what is needed to give it other arrays of the same layout."""

    def __init__(
        self,
        device: Device,
        home: str,
        launch: Launch,
        given: Mapping[str, View],
        made: Mapping[str, View],
        wraps: bool,
        fixed: Handles | None = None,
    ) -> None:
        """`made` are the outputs that the call allocates. `wraps` makes DeviceArrays of them.

        `fixed` are the handles of arrays that the caller does not pass.
        """
        self._fixed = fixed or {}
        self._device, self._home, self._launch, self._wraps = device, home, launch, wraps
        self._made = [(name, replace(view, data=None)) for name, view in made.items()]
        # For each input, the distances from `out` at which the two would overlap.
        self._clashes = []
        if out := given.get("out"):
            low, high = extent(out.shape, out.strides, out.dtype)
            spans = {n: extent(x.shape, x.strides, x.dtype) for n, x in given.items() if n != "out"}
            self._clashes = [(name, low - span[1], high - span[0]) for name, span in spans.items()]

    def __call__(self, handles: Handles) -> list[Any] | None:
        """The outputs that it made, or None if these arrays need the long way."""
        handles.update(self._fixed)
        for name, nearest, farthest in self._clashes:
            array, out = handles[name], handles["out"]
            if (
                array is out
                if self._device.arch.target == "wgsl"
                else nearest < array - out < farthest
            ):
                return None
        memory, results = self._device.memory(self._home), []
        for name, view in self._made:
            data, handle = memory.allocate(view.shape, view.dtype)
            handles[name] = handle
            if self._wraps:
                address = 0 if memory.home == "wgsl" else handle
                layout = (view.dtype, view.shape, view.strides, address, view.device)
                data = DeviceArray(View(data, memory.home, *layout), self._device)
            results.append(data)
        self._launch(memory, handles)
        return results


class Replays(dict[Hashable, Replay]):
    def keep(self, key: Hashable, replay: Replay | None) -> None:
        if key is not None and replay is not None:
            if len(self) >= _MOST_REPLAYS:
                self.clear()
            self[key] = replay


def signature(arguments: Mapping[str, Any]) -> tuple[Hashable, Handles]:
    """The key, which is None for a call that cannot be replayed, and each array's handle."""
    handles: Handles = {}
    if tangents_may_exist():
        return None, handles
    parts: list[Any] = [arguments.get("cu_seqlens_q") is arguments.get("cu_seqlens_kv")]
    try:
        for name, value in arguments.items():
            kind = type(value)
            if (reader := _readers.get(kind)) and name != "q_offset":
                handles[name], layout = reader(value)
                parts += (name, layout)
            elif kind in _VALUES and (name != "arch" or value is None or value in PRESETS):
                parts += (name, kind, value)
            else:
                parts += (name, _describe(name, value, handles))
    except (MayChange, RuntimeError):  # Sparse and nested tensors have no strides to read.
        return None, handles
    return tuple(parts), handles


def _describe(name: str, value: Any, handles: Handles) -> Any:
    if name == "inputs" and type(value) is dict:
        return tuple((k, _read(user_table_name(k), x, handles)) for k, x in value.items())
    if name == "rope_tables" and type(value) in (tuple, list) and len(value) == 2:
        return _read("rope_cos", value[0], handles), _read("rope_sin", value[1], handles)
    if name in ("mask_mod", "score_mod", "window"):
        return frozen(value)
    return _read(name, value, handles)


def _read(name: str, array: Any, handles: Handles) -> Hashable:
    if (kind := type(array)) not in _readers:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and kind in (torch.Tensor, torch.nn.Parameter):
            _readers[kind] = _read_tensor
        elif cupy and kind is cupy.ndarray:
            _readers[kind] = _read_cupy
        else:
            raise MayChange
    handles[name], layout = _readers[kind](array)
    return layout


def _read_tensor(x: Any) -> tuple[int, Hashable]:
    if not x.is_cuda or x.is_neg() or (x.requires_grad and sys.modules["torch"].is_grad_enabled()):
        raise MayChange
    address = x.data_ptr()
    return address, (x.dtype, x.shape, x.stride(), x.get_device(), address % _ALIGNMENT)


def _read_cupy(x: Any) -> tuple[int, Hashable]:
    memory = x.data
    return memory.ptr, (x.dtype, x.shape, x.strides, memory.device_id, memory.ptr % _ALIGNMENT)


def _read_device_array(x: DeviceArray) -> tuple[Any, Hashable]:
    view = x._view
    return view.handle, (view.dtype, view.shape, view.device, view.known)


_readers: dict[type, Callable[[Any], tuple[Any, Hashable]]] = {DeviceArray: _read_device_array}
