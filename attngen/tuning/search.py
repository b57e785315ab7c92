"""Try schedules, nearest to the best so far first, until the time is up."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from attngen.arch import Arch
from attngen.benchmark import Shape, Workload
from attngen.emission import build_program
from attngen.errors import DeviceError, Error, UnsupportedError
from attngen.families import FAMILIES, choose, schedule_of
from attngen.kernel import DECODE_QUERIES, Kernel
from attngen.placement import usable_arch
from attngen.runtime.device import Device
from attngen.schedule import Schedule, chosen_fields
from attngen.spec import Spec
from attngen.verification import verify

# A candidate this much slower than the best on a first look gets no second.
_HOPELESS = 1.15
# A smaller gain over the default is noise.
_WORTHWHILE = 1.01
_FINALISTS, _ROUNDS, _REPEATS = 3, 3, 7
_SEARCH_SHARE = 0.85


@dataclass
class Trial:
    schedule: Schedule
    kernel: Kernel | None = None
    seconds: float = math.inf
    rejection: str | None = None
    is_checked: bool = False


def default_schedule(spec: Spec, arch: Arch, shape: Shape) -> Schedule:
    return schedule_of(*choose(spec, arch, Schedule(decode=shape.q_len <= DECODE_QUERIES)))


def candidates(spec: Spec, arch: Arch, shape: Shape) -> list[Schedule]:
    """Every setting of the families' knobs that the device's limits allow."""
    found: dict[Schedule, None] = {}
    rotations = ("inline", "prepass") if spec.rope and spec.rope.rotate == "qk" else (None,)
    for family in FAMILIES:
        if family.target != arch.target or (family.decodes and shape.q_len > 8 * DECODE_QUERIES):
            continue
        if family.outdone_by in arch.features:
            continue
        knobs: dict[str, Any] = {**family.knobs, "k_rotation": rotations}
        for values in product(*knobs.values()):
            try:
                wanted = Schedule(family=family.name, **dict(zip(knobs, values, strict=True)))
                found[schedule_of(*choose(spec, arch, wanted))] = None
            except UnsupportedError:
                continue
    return list(found)


def _distance(a: Schedule, b: Schedule) -> float:
    ours, theirs = chosen_fields(a), chosen_fields(b)
    total = 4.0 * (a.family != b.family) + (a.k_rotation != b.k_rotation)
    sizes = [name for name in ours.keys() & theirs.keys() if type(ours[name]) is int]
    return total + sum(abs(math.log2(ours[name] / theirs[name])) for name in sorted(sizes))


class Search:
    def __init__(
        self,
        spec: Spec,
        device: Device,
        limit: Arch | None,
        shape: Shape,
        inputs: Mapping[str, Any] | None,
        budget: float,
    ) -> None:
        self._deadline = time.monotonic() + _SEARCH_SHARE * budget
        self._spec, self._device, self._limit, self._inputs = spec, device, limit, inputs
        self._arch, self._shape = usable_arch(device, limit), shape
        self._workload = Workload(spec, device.arch.target, shape, inputs)
        self.trials: list[Trial] = []

    def run(self, show: Callable[[str], None]) -> tuple[Trial, Trial]:
        """The default's trial and the winner's."""
        default = Trial(default_schedule(self._spec, self._arch, self._shape))
        default.kernel = Kernel(self._spec, self._device, self._limit, default.schedule)
        default.seconds = self._time(default, _REPEATS)
        self.trials.append(default)
        self._climb(default if self._passes(default) else None, show)

        show("timing the finalists")
        ranked = sorted((t for t in self.trials if not t.rejection), key=lambda t: t.seconds)
        finalists = [t for t in ranked[:_FINALISTS] if t.is_checked and t is not default]
        finalists.append(default)
        rounds = [[self._time(t, _REPEATS) for t in finalists] for _ in range(_ROUNDS)]
        for trial, times in zip(finalists, zip(*rounds, strict=True), strict=True):
            trial.seconds = statistics.median(times)
        if not (sound := [trial for trial in finalists if not trial.rejection]):
            raise DeviceError(f"No schedule gave right results on {self._device.name}.")
        return default, min(sound, key=lambda t: t.seconds / (_WORTHWHILE if t is default else 1))

    def _climb(self, best: Trial | None, show: Callable[[str], None]) -> None:
        start = self.trials[0].schedule
        waiting = [s for s in candidates(self._spec, self._arch, self._shape) if s != start]
        total, workers = len(waiting) + 1, min(os.cpu_count() or 1, 16)
        pool = ThreadPoolExecutor(workers)
        try:
            while waiting and (left := self._deadline - time.monotonic()) > 0:
                show(f"{len(self.trials)} of {total} schedules tried")
                waiting.sort(key=partial(_distance, best.schedule if best else start))
                batch = [pool.submit(self._compiled, schedule) for schedule in waiting[:workers]]
                del waiting[:workers]
                # Nothing compiles during timing, where a busy host could pass for a slow kernel.
                wait(batch, timeout=left)
                for compiled in batch:
                    if not compiled.done() or time.monotonic() > self._deadline:
                        return
                    self.trials.append(trial := compiled.result())
                    if self._beats(trial, best.seconds if best else math.inf):
                        best = trial
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _compiled(self, schedule: Schedule) -> Trial:
        try:
            if flaw := self._device.flaw_of(build_program(self._spec, self._arch, schedule)):
                return Trial(schedule, rejection=flaw)
            return Trial(schedule, Kernel(self._spec, self._device, self._limit, schedule))
        except Error as error:
            return Trial(schedule, rejection=str(error).splitlines()[0])

    def _beats(self, trial: Trial, seconds: float) -> bool:
        if trial.rejection:
            return False
        try:
            trial.seconds = self._time(trial, 1)
            if trial.seconds < _HOPELESS * seconds:
                trial.seconds = self._time(trial, _REPEATS)
            return trial.seconds < seconds and self._passes(trial)
        except UnsupportedError as error:
            trial.rejection = str(error)
            return False

    def _time(self, trial: Trial, repeats: int) -> float:
        assert trial.kernel is not None
        return self._workload.seconds(trial.kernel, repeats)

    def _passes(self, trial: Trial) -> bool:
        assert trial.kernel is not None
        right = self._workload.is_right(trial.kernel) and verify(trial.kernel, inputs=self._inputs)
        trial.is_checked, trial.rejection = True, None if right else "wrong results"
        return bool(right)
