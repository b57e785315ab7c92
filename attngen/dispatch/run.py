"""The launch of a checked call."""

from functools import cache
from typing import Any

import numpy as np

from attngen.base.arrays import DeviceArray, View
from attngen.base.errors import InputError
from attngen.calls.attention import Call
from attngen.calls.precision import guard_wide_tables
from attngen.dispatch.replay import Replay
from attngen.dispatch.results import AttentionState, first_home, leader_of, like
from attngen.runtime.device import Device
from attngen.runtime.launch import Launcher
from attngen.spec import Spec


@cache
def zero_offsets(device: Device, bits: int) -> View:
    """Stands in for an array of offsets. Kept for good, since a CUDA graph may refer to it."""
    view = device.memory("ours").empty((2**bits,), "int32")
    device.write(view, np.zeros(view.shape, np.int32))
    view.is_ours = True
    return view


def run(
    spec: Spec, launcher: Launcher, call: Call, given: tuple[Any, Any, Any, Any]
) -> tuple[AttentionState, Replay | None]:
    """Launch a checked call. `given` is q, k, v and out as the caller passed them."""
    main, dtype = [*(call.arrays[name] for name in "qkv"), call.out], call.arrays["q"].dtype
    if call.out is not None and call.out.dtype != dtype:
        raise InputError(f"out must have the dtype of q, {dtype}; found {call.out.dtype}.")
    leader, home = leader_of(given, main)
    library = first_home([*main, *call.arrays.values()])
    memory = launcher.device.memory(library)
    guard_wide_tables(spec, call.inputs, memory)
    views = call.arrays | ({"out": call.out} if call.out else {})
    made = {} if call.out else {"out": memory.empty(call.out_shape, dtype)}
    if "lse" in launcher.program.manifest["spec"]["takes"]:
        made["lse"] = memory.empty(call.lse_shape, "float32")
    replay = None
    if 0 not in call.out_shape and (launch := launcher.run(memory, _values(call), views | made)):
        on_device = {name: view for name, view in views.items() if view.home != "host"}
        zeros = views.get("q_offset") if call.q_offset != "array" else None
        fixed = {"q_offset": zeros.handle} if zeros else {}
        wraps = isinstance(leader, DeviceArray)
        replay = Replay(launcher.device, library, launch, on_device, made, wraps, fixed)
    results = {name: like(leader, home, view, launcher.device) for name, view in made.items()}
    out, lse = results.get("out", given[3]), results.get("lse")
    return AttentionState(out, lse, layout=call.layout), replay


def _values(call: Call) -> dict[str, Any]:
    sizes = ("batch", "heads", "q_len", "kv_len", "pages", "page_size")
    values: dict[str, Any] = {name: getattr(call, name) for name in sizes}
    if call.q_offset not in (None, "end"):
        values["align_end"] = 0
    if isinstance(call.q_offset, int):
        values["q_shift"] = call.q_offset
    if call.scale is not None:
        values["scale"] = call.scale
    return values
