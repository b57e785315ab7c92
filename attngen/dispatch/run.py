"""The one way from an operation's arguments to its results.

A call takes the first of three ways that is open to it. One like an earlier call in all but its
addresses only launches. One that differs in its lengths too evaluates the program's formulas. Any
other is checked, placed and planned.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar

from attngen.base.arrays import DeviceArray, View
from attngen.dispatch.devices import Site, device_of, place
from attngen.dispatch.replay import Chooser, Job, Pattern, Replay, Route
from attngen.dispatch.results import first_home, leader_of, like
from attngen.dispatch.signature import Signature, signature_of
from attngen.runtime.device import Device, Memory

__all__ = ["Arguments", "Chooser", "Job", "Operation"]

Arguments = dict[str, Any]
_MOST_REPLAYS, _MOST_PATTERNS = 512, 8


class Operation(ABC):
    leaders: ClassVar[tuple[str, ...]]
    """The first of these arrays to be on a device decides the stream, and the kind of results."""
    updates: ClassVar[tuple[str, ...]] = ()
    """The arrays that it changes in place."""

    def __init__(self) -> None:
        self._replays: dict[Hashable, Replay] = {}
        self._patterns: dict[Hashable, list[Pattern]] = {}

    @abstractmethod
    def read(self, arguments: Arguments) -> Job:
        """Checks all that can be checked before a launch."""

    @abstractmethod
    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser: ...

    def site(self, home: Device | None, arguments: Arguments) -> Site:
        return place(home, arguments.get("target"), arguments.get("arch"))

    def supply(self, job: Job, device: Device, memory: Memory) -> dict[str, View]:
        """Arrays that the program takes and the caller left out. They must live for good."""
        return {}

    def forget(self) -> None:
        self._replays.clear()
        self._patterns.clear()

    def run(self, arguments: Arguments) -> list[Any]:
        """The results that it allocated."""
        if (signature := signature_of(arguments)) is not None:
            settings, geometry, handles = signature
            replay = self._replays.get(settings + geometry) or self._resized(settings, geometry)
            if replay and (results := replay(handles)) is not None:
                return results
        return self._run_anew(arguments, signature)

    def _resized(self, settings: tuple[Any, ...], geometry: tuple[Any, ...]) -> Replay | None:
        for pattern in self._patterns.get(settings, ()):
            if replay := pattern.replay_at(geometry):
                return self._kept(settings + geometry, replay)
        return None

    def _kept(self, key: Hashable, replay: Replay) -> Replay:
        if len(self._replays) >= _MOST_REPLAYS:
            self._replays.clear()
        self._replays[key] = replay
        return replay

    def _run_anew(self, arguments: Arguments, signature: Signature | None) -> list[Any]:
        job = self.read(arguments)
        site = self.site(device_of(job.arrays), arguments)
        leaders, device = [job.arrays.get(name) for name in self.leaders], site.device
        leader, home = leader_of(map(arguments.get, self.leaders), leaders)
        library = first_home([*leaders, *job.arrays.values()])
        choose, memory = self.chooser(job, site, arguments), device.memory(library)
        launcher, supplied = choose(job.values), self.supply(job, device, memory)
        made = {name: memory.empty(*layout) for name, layout in job.results.items()}
        arrays = job.arrays | supplied | made
        has_work = all(arrays[name].size for name in (self.leaders if self.updates else ["out"]))
        if has_work and (launch := launcher.run(memory, job.values, arrays)) and signature:
            settings, geometry, handles = signature
            route = Route(device, library, memory, supplied, isinstance(leader, DeviceArray))
            pattern = Pattern(route, job, choose, list(handles), geometry, self.updates)
            self._kept(settings + geometry, pattern.replay_of(launch, geometry))
            if job.axes is not None:
                if len(self._patterns) >= _MOST_REPLAYS:
                    self._patterns.clear()
                earlier = self._patterns.get(settings, [])
                self._patterns[settings] = [pattern, *earlier][:_MOST_PATTERNS]
        return [like(leader, home, view, device) for view in made.values()]
