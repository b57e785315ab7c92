"""A compiled kernel."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

from attngen.api.compiling import compilable
from attngen.api.keywords import CallOptions
from attngen.base import checks
from attngen.base.errors import InputError
from attngen.calls.against_spec import check_call, check_values
from attngen.calls.attention import read_call, shape_of
from attngen.calls.precision import check_precision
from attngen.dispatch.devices import device_of
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.replay import Replay, Replays, signature
from attngen.dispatch.results import AttentionState
from attngen.dispatch.run import run, zero_offsets
from attngen.dispatch.schedules import winners_for
from attngen.program import Program
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.runtime.device import Device
from attngen.spec import Spec
from attngen.spec.operands import PER_CALL


class Kernel:
    """What `compile` returns. Call it with q, k, v and per-call keywords, at any lengths."""

    def __init__(self, spec: Spec, device: Device, limit: Arch | None, schedule: Schedule) -> None:
        self._spec, self._device, self._limit, self._wanted = spec, device, limit, schedule
        winners = winners_for(spec, device, limit, schedule)
        self._repertoire = Repertoire(spec, device, limit, schedule, winners)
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
        return self._repertoire.launchers[self._wanted].program

    @property
    def schedule(self) -> Schedule:
        """That of `program`, with every field that its family uses filled in."""
        return Schedule(**self.program.manifest["schedule"])

    @compilable
    def __call__(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> Any:
        """The output: the same kind of array as q, or `out` if that is given."""
        arguments = {"q": q, "k": k, "v": v, **options}
        key, handles = signature(arguments)
        if (replay := self._replays.get(key)) and (made := replay(handles)) is not None:
            return made[0] if options.get("out") is None else options["out"]
        state, replay = self._checked_run(self._repertoire, (q, k, v), options)
        self._replays.keep(key, replay)
        return state.out

    @compilable
    def state(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> AttentionState:
        """The output and the log-sum-exp. Compiles once more unless the spec takes "lse"."""
        key, handles = signature({"q": q, "k": k, "v": v, **options})
        if (replay := self._state_replays.get(key)) and (made := replay(handles)) is not None:
            out = made[0] if options.get("out") is None else options["out"]
            return AttentionState(out, made[-1], layout=self._spec.layout)
        state, replay = self._checked_run(self._state_repertoire, (q, k, v), options)
        self._state_replays.keep(key, replay)
        return state

    @cached_property
    def _state_repertoire(self) -> Repertoire:
        spec = replace(self._spec, takes=(*self._spec.takes, "lse"))
        return Repertoire(spec, self._device, self._limit, self._wanted, self._repertoire.winners)

    def _checked_run(
        self, repertoire: Repertoire, qkv: tuple[Any, Any, Any], options: Mapping[str, Any]
    ) -> tuple[AttentionState, Replay | None]:
        spec = repertoire.spec
        checks.known_keys("per-call keyword", options, PER_CALL)
        call = read_call(*qkv, spec.layout, options)
        check_call(spec, call)
        check_values(spec, call)
        check_precision(spec, call.inputs)
        if (home := device_of({**call.arrays, "out": call.out})) and home is not self._device:
            raise InputError(
                f"This kernel runs on {self._device.name} ({self.target}), and the arrays are on "
                f"another device, {home.name} ({home.arch.target}). Compile a kernel there."
            )
        if "q_offset" in spec.takes and call.q_offset != "array":
            call.arrays["q_offset"] = zero_offsets(self._device, call.batch.bit_length())
        return run(spec, repertoire.for_shape(shape_of(call)), call, (*qkv, options.get("out")))

    def __repr__(self) -> str:
        return f"<attngen.Kernel on {self._device.name} ({self.target}): {self.schedule}>"


def device_of_kernel(kernel: Kernel) -> Device:
    return kernel._device


def pinned_alternatives(kernel: Kernel) -> list[Kernel]:
    """One for each stored winner or alternative default, which runs it at every shape."""
    others = [s for s in kernel._repertoire.launchers if s != kernel._wanted and s.family]
    return [Kernel(kernel.spec, kernel._device, kernel._limit, schedule) for schedule in others]
