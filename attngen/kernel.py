"""A compiled kernel, and the cache of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Unpack

import numpy as np

from attngen import checks
from attngen.agreement import check_call, check_values
from attngen.arch import Arch
from attngen.arrays import TARGET_OF_HOME, DeviceArray, View, as_torch, host_view, is_torch, to_host
from attngen.call import PER_CALL, Call, read_call
from attngen.emission import build_program
from attngen.errors import InputError
from attngen.options import CallOptions
from attngen.program import Program
from attngen.runtime import open_device
from attngen.runtime.device import Device
from attngen.runtime.launch import Launcher
from attngen.schedule import Schedule
from attngen.spec import Spec


class AttentionState(NamedTuple):
    """Attention over some keys, with what is needed to join it with attention over others.

    Attributes:
        out: The output.
        lse: Each row's log-sum-exp of scores: float32 [batch, heads, q_len], natural logarithm.
    """

    out: Any
    lse: Any


@lru_cache(maxsize=256)
def load(spec: Spec, device: Device, limit: Arch | None, schedule: Schedule) -> Launcher:
    arch = device.arch if limit is None else device.arch.within(limit)
    return Launcher(build_program(spec, arch, schedule), device)


class Kernel:
    """What `compile` returns. Call it with q, k, v and per-call keywords, at any lengths."""

    def __init__(self, spec: Spec, device: Device, limit: Arch | None, schedule: Schedule) -> None:
        self._spec, self._device, self._limit = spec, device, limit
        self._launcher = load(spec, device, limit, schedule)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def target(self) -> str:
        return self._device.arch.target

    @property
    def program(self) -> Program:
        return self._launcher.program

    @property
    def schedule(self) -> Schedule:
        """With every field that the kernel's family uses filled in."""
        return Schedule(**self.program.manifest["schedule"])

    def __call__(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> Any:
        """The output: the same kind of array as q, or `out` if that is given."""
        return self._checked_run(self._launcher, q, k, v, options).out

    def state(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> AttentionState:
        """The output and the log-sum-exp. Compiles once more unless the spec takes "lse"."""
        launcher = self._launcher
        if "lse" not in self._spec.takes:
            spec = replace(self._spec, takes=(*self._spec.takes, "lse"))
            launcher = load(spec, self._device, self._limit, self.schedule)
        return self._checked_run(launcher, q, k, v, options)

    def _checked_run(
        self, launcher: Launcher, q: Any, k: Any, v: Any, options: Mapping[str, Any]
    ) -> AttentionState:
        checks.known_keys("per-call keyword", options, PER_CALL)
        call = read_call(q, k, v, self._spec.layout, options)
        check_call(self._spec, call)
        check_values(self._spec, call)
        if (home := device_of(call)) is not None and home is not self._device:
            raise InputError(
                f"This kernel runs on {self._device.name} ({self.target}), and the arrays are on "
                f"another device, {home.name} ({home.arch.target}). Compile a kernel there."
            )
        if "q_offset" in self._spec.takes and call.q_offset != "array":
            offset = call.q_offset if isinstance(call.q_offset, int) else 0
            call.arrays["q_offset"] = host_view(np.full(call.batch, offset, np.int32))
        return run(launcher, call, (q, k, v, options.get("out")))

    def __repr__(self) -> str:
        return f"<attngen.Kernel on {self._device.name} ({self.target}): {self.schedule}>"


def device_of(call: Call) -> Device | None:
    """The device that the call's arrays live on; None if they are all on the host."""
    found: tuple[str, Any, str] | None = None
    for name, view in (*call.arrays.items(), ("out", call.out)):
        if view is None or view.home == "host":
            continue
        place = (TARGET_OF_HOME[view.home], view.device, name)
        found = found or place
        if place[:2] != found[:2]:
            raise InputError(f"{found[2]} and {name} are on different devices. Move one of them.")
    return found and open_device(found[0], found[1])


def run(launcher: Launcher, call: Call, given: tuple[Any, Any, Any, Any]) -> AttentionState:
    """Launch a checked call. `given` is q, k, v and out as the caller passed them."""
    main = [*(call.arrays[name] for name in "qkv"), call.out]
    dtype = call.arrays["q"].dtype
    if call.out is not None and call.out.dtype != dtype:
        raise InputError(f"out must have the dtype of q, {dtype}; found {call.out.dtype}.")
    # Results are the kind of the first of these that is on the device, or else the kind of q.
    leader, home = next(
        (
            (x, view.home)
            for x, view in zip(given, main, strict=True)
            if view and view.home != "host"
        ),
        (given[0], "host"),
    )
    sides = (view.home for view in call.arrays.values() if view.home != "host")
    memory = launcher.device.memory(next(sides, home) if home == "host" else home)
    outputs = {"out": call.out or memory.empty(call.out_shape, dtype)}
    if "lse" in launcher.program.manifest["spec"]["takes"]:
        outputs["lse"] = memory.empty(call.lse_shape, "float32")
    if outputs["out"].size:
        launcher.run(memory, _values(call), call.arrays | outputs)

    out = _like(leader, home, outputs["out"]) if call.out is None else given[3]
    return AttentionState(out, _like(leader, home, outputs["lse"]) if "lse" in outputs else None)


def _values(call: Call) -> dict[str, Any]:
    values: dict[str, Any] = {
        "batch": call.batch,
        "heads": call.heads,
        "q_len": call.q_len,
        "kv_len": call.kv_len,
    }
    if call.q_offset not in (None, "end"):
        values["align_end"] = 0
    if isinstance(call.q_offset, int):
        values["q_offset"] = call.q_offset
    if call.scale is not None:
        values["scale"] = call.scale
    return values


def _like(leader: Any, home: str, view: View) -> Any:
    if isinstance(leader, DeviceArray):
        return DeviceArray(view)
    if home != "host":
        return view.data
    return as_torch(to_host(view)) if is_torch(leader) else to_host(view)
