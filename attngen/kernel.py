"""A compiled kernel, the cache of them, and the launch of a checked call."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, Unpack

import numpy as np

from attngen import checks
from attngen.agreement import check_call, check_values
from attngen.arch import Arch
from attngen.arrays import DeviceArray, View
from attngen.call import PER_CALL, Call, read_call
from attngen.emission.stored import stored_program
from attngen.errors import InputError
from attngen.options import CallOptions
from attngen.placement import device_of, first_home, leader_of, like, usable_arch
from attngen.program import Program
from attngen.replay import Replay, Replays, signature
from attngen.runtime.device import Device
from attngen.runtime.launch import Launcher
from attngen.schedule import Schedule, leaves_kind_open
from attngen.selection import Shape, Winners, defaults, schedule_for, shape_of, tuned_schedules
from attngen.spec import Spec
from attngen.state import AttentionState


@lru_cache(maxsize=256)
def load(spec: Spec, device: Device, limit: Arch | None, schedule: Schedule) -> Launcher:
    return Launcher(stored_program(spec, usable_arch(device, limit), schedule), device)


@lru_cache(maxsize=64)
def load_together(
    spec: Spec, device: Device, limit: Arch | None, schedules: tuple[Schedule, ...]
) -> dict[Schedule, Launcher]:
    """NVRTC runs without the interpreter's lock, so this takes little longer than one `load`."""
    one = partial(load, spec, device, limit)
    if len(schedules) == 1 or device.arch.target != "cuda":
        return {schedule: one(schedule) for schedule in schedules}
    with ThreadPoolExecutor(len(schedules)) as pool:
        return dict(zip(schedules, pool.map(one, schedules), strict=True))


def load_for_shape(
    spec: Spec, device: Device, limit: Arch | None, wanted: Schedule, shape: Shape
) -> Launcher:
    """Compiles the default prefill kernels all at once, so that no other length will wait."""
    winners = tuned_schedules(spec, device, limit)
    schedule = schedule_for(spec, device, limit, wanted, winners, shape)
    prefills = defaults(spec, device, limit, wanted).prefills if leaves_kind_open(wanted) else ()
    together = prefills if schedule in prefills else (schedule,)
    return load_together(spec, device, limit, together)[schedule]


class Kernel:
    """What `compile` returns. Call it with q, k, v and per-call keywords, at any lengths."""

    def __init__(self, spec: Spec, device: Device, limit: Arch | None, schedule: Schedule) -> None:
        self._spec, self._device, self._limit, self._wanted = spec, device, limit, schedule
        # Every program is compiled now, so that no length ever waits for a compiler.
        schedules = [schedule]
        self._tuned: Winners = {}
        if leaves_kind_open(schedule):
            self._tuned = tuned_schedules(spec, device, limit)
            untuned = defaults(spec, device, limit, schedule)
            schedules = [*untuned.prefills, untuned.decode, *self._tuned.values()]
        self._launchers = load_together(spec, device, limit, tuple(dict.fromkeys(schedules)))
        self._replays, self._state_replays = Replays(), Replays()

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def target(self) -> str:
        return self._device.arch.target

    @property
    def program(self) -> Program:
        """The one that `emit` gives: untuned, and for many queries unless the schedule decodes."""
        return self._launchers[self._wanted].program

    @property
    def schedule(self) -> Schedule:
        """That of `program`, with every field that its family uses filled in."""
        return Schedule(**self.program.manifest["schedule"])

    def __call__(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> Any:
        """The output: the same kind of array as q, or `out` if that is given."""
        arguments = {"q": q, "k": k, "v": v, **options}
        key, handles = signature(arguments)
        if (replay := self._replays.get(key)) and (made := replay(handles)) is not None:
            return made[0] if options.get("out") is None else options["out"]
        state, replay = self._checked_run(self._spec, (q, k, v), options)
        self._replays.keep(key, replay)
        return state.out

    def state(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> AttentionState:
        """The output and the log-sum-exp. Compiles once more unless the spec takes "lse"."""
        key, handles = signature({"q": q, "k": k, "v": v, **options})
        if (replay := self._state_replays.get(key)) and (made := replay(handles)) is not None:
            out = made[0] if options.get("out") is None else options["out"]
            return AttentionState(out, made[-1], layout=self._spec.layout)
        spec = replace(self._spec, takes=(*self._spec.takes, "lse"))
        state, replay = self._checked_run(spec, (q, k, v), options)
        self._state_replays.keep(key, replay)
        return state

    def _checked_run(
        self, spec: Spec, qkv: tuple[Any, Any, Any], options: Mapping[str, Any]
    ) -> tuple[AttentionState, Replay | None]:
        checks.known_keys("per-call keyword", options, PER_CALL)
        call = read_call(*qkv, spec.layout, options)
        check_call(spec, call)
        check_values(spec, call)
        if (home := device_of({**call.arrays, "out": call.out})) and home is not self._device:
            raise InputError(
                f"This kernel runs on {self._device.name} ({self.target}), and the arrays are on "
                f"another device, {home.name} ({home.arch.target}). Compile a kernel there."
            )
        if "q_offset" in spec.takes and call.q_offset != "array":
            call.arrays["q_offset"] = _zeros(self._device, call.batch.bit_length())
        device, limit, launchers = self._device, self._limit, self._launchers
        shape = shape_of(call)
        schedule = schedule_for(self._spec, device, limit, self._wanted, self._tuned, shape)
        if spec is not self._spec and spec != self._spec:
            launchers = load_together(spec, device, limit, tuple(launchers))
        return run(launchers[schedule], call, (*qkv, options.get("out")))

    def __repr__(self) -> str:
        return f"<attngen.Kernel on {self._device.name} ({self.target}): {self.schedule}>"


def device_of_kernel(kernel: Kernel) -> Device:
    return kernel._device


def tuned_kernels(kernel: Kernel) -> list[Kernel]:
    """One for each stored winner or alternative default, which runs it at every shape."""
    others = [s for s in kernel._launchers if s != kernel._wanted and s.family]
    return [Kernel(kernel.spec, kernel._device, kernel._limit, schedule) for schedule in others]


@cache
def _zeros(device: Device, bits: int) -> View:
    """Stands in for an array of offsets. Kept for good, since a CUDA graph may refer to it."""
    view = device.memory("ours").empty((2**bits,), "int32")
    device.write(view, np.zeros(view.shape, np.int32))
    view.is_ours = True
    return view


def run(
    launcher: Launcher, call: Call, given: tuple[Any, Any, Any, Any]
) -> tuple[AttentionState, Replay | None]:
    """Launch a checked call. `given` is q, k, v and out as the caller passed them."""
    main, dtype = [*(call.arrays[name] for name in "qkv"), call.out], call.arrays["q"].dtype
    if call.out is not None and call.out.dtype != dtype:
        raise InputError(f"out must have the dtype of q, {dtype}; found {call.out.dtype}.")
    leader, home = leader_of(given, main)
    library = first_home([*main, *call.arrays.values()])
    memory = launcher.device.memory(library)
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
