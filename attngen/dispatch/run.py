"""The one way from an operation's arguments to its results.

A call takes the first of three ways that is open to it. One like an earlier call in all but its
addresses only launches. One that differs in its lengths too evaluates the program's formulas. Any
other is checked, placed and planned.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from attngen.base.arrays import DeviceArray, View, note_write, view_of
from attngen.dispatch.devices import Site, device_of, place
from attngen.dispatch.foreign import has_foreign_arrays, run_on_imports
from attngen.dispatch.replay import Chooser, Job, Pattern, Replay, Route
from attngen.dispatch.results import first_home, leader_of, like
from attngen.dispatch.signature import Signature, signature_of
from attngen.runtime.device import Device, Launch, Memory
from attngen.spec.operands import PAIR_AXES

__all__ = ["Arguments", "Chooser", "Job", "Operation"]

Arguments = dict[str, Any]
_MOST_SETTINGS, _MOST_PATTERNS = 512, 12


class _History:
    """Of the calls that have the same settings."""

    def __init__(self) -> None:
        self.patterns: list[Pattern] = []
        self.replays: dict[Hashable, tuple[Pattern, Replay]] = {}

    def keep(self, key: Hashable, pattern: Pattern, replay: Replay) -> None:
        if len(self.replays) >= pattern.most_kept:
            self.replays.clear()
        self.replays[key] = pattern, replay
        # The next new length is likely to match it too.
        if pattern is not self.patterns[0]:
            self.patterns = [pattern, *(x for x in self.patterns if x is not pattern)]


class Operation(ABC):
    leaders: ClassVar[tuple[str, ...]]
    """The first of these arrays to be on a device decides the stream, and the kind of results."""
    updates: ClassVar[tuple[str, ...]] = ()
    """The arrays that it changes in place."""
    written: ClassVar[tuple[str, ...]] = ()
    """The caller's arrays that it writes to, if they are given."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}

    @abstractmethod
    def read(self, arguments: Arguments) -> Job:
        """Checks all that can be checked before a launch."""

    @abstractmethod
    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser: ...

    def site(self, home: Device | None, arguments: Arguments) -> Site:
        return place(home, arguments.get("target"), arguments.get("arch"))

    def supply(self, job: Job, device: Device, memory: Memory) -> dict[str, View]:
        """Arrays that the program takes and the caller left out, which must live for good."""
        return {}

    def has_work(self, arrays: Mapping[str, View]) -> bool:
        return bool(arrays["out"].size)

    def forget(self) -> None:
        self._histories.clear()

    def run(self, arguments: Arguments) -> list[Any]:
        """The results that it allocated."""
        for name in self.written:
            if name in arguments:
                note_write(arguments[name])
        signature = signature_of(arguments)
        if signature is None or (history := self._histories.get(signature[0])) is None:
            return self._run_anew(arguments, signature)
        _, geometry, handles, stamps = signature
        if found := history.replays.get(key := geometry + stamps):
            pattern, replay = found
        else:
            for pattern in history.patterns:
                if replay := pattern.replay_at(geometry):  # type: ignore[assignment]
                    break
            else:
                return self._run_anew(arguments, signature)
            if pattern.is_plain or not self.read(arguments).is_checked_each_time:
                history.keep(key, pattern, replay)
        results = pattern.launch(replay, handles)
        return self._run_anew(arguments, signature) if results is None else results

    def check(self, arguments: Arguments) -> None:
        """Refuses what `run` would, and runs no kernel of the operation."""
        signature = signature_of(arguments)
        if signature and (history := self._histories.get(signature[0])):
            _, geometry, _, stamps = signature
            if geometry + stamps in history.replays:
                return
            if any(x.is_plain and x.replay_at(geometry) for x in history.patterns):
                return
        job = self.read(arguments)
        site = self.site(device_of(job.arrays), arguments)
        choose = self.chooser(job, site, arguments)
        launcher = choose(*(job.values.get(name, 0) for name in PAIR_AXES))
        library = first_home([*map(job.arrays.get, self.leaders), *job.arrays.values()])
        memory = site.device.memory(library)
        arrays = job.arrays | self.supply(job, site.device, memory)
        shapes = {name: view.shape for name, view in arrays.items()}
        shapes |= {name: shape for name, (shape, _) in job.results.items()}
        if all(map(all, shapes.values())):
            # The kernel's own limits, for packed arrays: a launch copies what it cannot follow.
            layouts = [
                (name, shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))])
                for name, shape in shapes.items()
            ]
            launcher.prepare(job.values, layouts, memory.overrides)

    def _run_anew(self, arguments: Arguments, signature: Signature | None) -> list[Any]:
        if signature is None and has_foreign_arrays(arguments):
            return run_on_imports(self.run, arguments, self.leaders, self.updates)
        job = self.read(arguments)
        site = self.site(device_of(job.arrays), arguments)
        leaders, device = [job.arrays.get(name) for name in self.leaders], site.device
        leader, home = leader_of(map(arguments.get, self.leaders), leaders)
        library = first_home([*leaders, *job.arrays.values()])
        choose, memory = self.chooser(job, site, arguments), device.memory(library)
        launcher = choose(*(job.values.get(name, 0) for name in PAIR_AXES))
        supplied = self.supply(job, device, memory)
        made = {name: memory.empty(*layout) for name, layout in job.results.items()}
        arrays = job.arrays | supplied | made
        if job.swaps_out:
            arrays["out"] = view_of("out", made["out"].data.swapaxes(1, 2))
        has_work = self.has_work(arrays)
        if has_work and (launch := launcher.run(memory, job.values, arrays)) and signature:
            route = Route(
                device, library, choose, launcher, supplied, isinstance(leader, DeviceArray)
            )
            pattern = Pattern(job, route, memory, signature, self.updates, self.written)
            self._remember(signature, pattern, None if job.is_checked_each_time else launch)
        return [like(leader, home, view, device, memory) for view in made.values()]

    def _remember(self, signature: Signature, pattern: Pattern, launch: Launch | None) -> None:
        settings, geometry, _, stamps = signature
        if len(self._histories) >= _MOST_SETTINGS:
            self._histories.clear()
        history = self._histories.setdefault(settings, _History())
        history.patterns = [pattern, *history.patterns][:_MOST_PATTERNS]
        if launch and (replay := pattern.first_replay(launch)):
            history.keep(geometry + stamps, pattern, replay)
