"""Try schedules, nearest to the best so far first, until the time is up."""

import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from attngen.api.kernel import BackwardKernel, Kernel, pinned_kernel
from attngen.api.verify import verify_each
from attngen.base.errors import DeviceError, Error, UnsupportedError
from attngen.compiler.families import choose, families_of, schedule_of
from attngen.compiler.families.decoding import DECODE_QUERIES
from attngen.compiler.programs.attention import build_program
from attngen.compiler.programs.backward import build_backward_program
from attngen.dispatch.devices import Site
from attngen.dispatch.schedules import default_for, has_room_to_decode
from attngen.program import Program
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape, chosen_fields
from attngen.spec import Spec
from attngen.spec.gradients import BackwardForm
from attngen.tuning.workload import workload_for

# A candidate this much slower than the best on a first look gets no second.
_HOPELESS = 1.15
# A smaller gain over the default is noise.
_WORTHWHILE = 1.01
_FINALISTS, _ROUNDS, _REPEATS = 3, 3, 7
# Shares of the budget: for the search before the finals, and for the repeats of one timing.
_SEARCH_SHARE, _TIMING_SHARE = 0.85, 0.005


@dataclass(eq=False)
class Trial:
    schedule: Schedule
    kernel: Kernel | BackwardKernel | None = None
    seconds: float = math.inf
    rejection: str | None = None
    is_checked: bool = False


def default_schedule(
    spec: Spec, site: Site, shape: Shape, backward: BackwardForm | None = None
) -> Schedule:
    chosen = Schedule() if backward else default_for(spec, site, Schedule(), shape)
    return schedule_of(*choose(spec, site.arch, chosen, families_of(backward)))


def candidates(
    spec: Spec, arch: Arch, shape: Shape, backward: BackwardForm | None = None
) -> list[Schedule]:
    """Every setting of the families' knobs that the device's limits allow."""
    found: dict[Schedule, None] = {}
    rotations = ("inline", "prepass") if spec.rope and spec.rope.rotate == "qk" else (None,)
    may_decode = shape.q_len <= 8 * DECODE_QUERIES and has_room_to_decode(spec, shape)
    for family in (families := families_of(backward)):
        if family.target != arch.target or family.outdone_by in arch.features:
            continue
        if (family.decodes and not may_decode) or shape.q_len > family.most_tuned_queries:
            continue
        knobs: dict[str, Any] = {**family.knobs, "k_rotation": rotations}
        for values in product(*knobs.values()):
            try:
                wanted = Schedule(family=family.name, **dict(zip(knobs, values, strict=True)))
                found[schedule_of(*choose(spec, arch, wanted, families))] = None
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
        site: Site,
        shape: Shape,
        inputs: Mapping[str, Any] | None,
        budget: float,
        backward: BackwardForm | None = None,
    ) -> None:
        self._budget, start = budget, time.monotonic()
        self._deadline, self._end = start + _SEARCH_SHARE * budget, start + budget
        self._spec, self._site, self._inputs = spec, site, inputs
        self._arch, self._shape, self._backward = site.arch, shape, backward
        self._workload = workload_for(spec, site, shape, inputs, backward)
        self._candidates = candidates(spec, self._arch, shape, backward)
        self.trials: list[Trial] = []

    @property
    def was_cut_short(self) -> bool:
        """Whether the time ran out before any schedule but the default was tried."""
        return len(self.trials) == 1 and bool(set(self._candidates) - {self.trials[0].schedule})

    def run(
        self, show: Callable[[str], None], incumbent: Schedule | None = None
    ) -> tuple[Trial, Trial]:
        """The default's trial and the winner's. `incumbent` is tried whatever the budget."""
        default = Trial(default_schedule(self._spec, self._site, self._shape, self._backward))
        default.kernel = self._kernel(self._spec, default.schedule)
        self.trials.append(default)
        self._measure(default, math.inf)
        best = default if self._passes(default) else None
        if incumbent and incumbent != default.schedule:
            best = self._better(best, self._compiled(incumbent))
        self._climb(best, show)

        show("timing the finalists")
        sound = [trial for trial in self.trials if trial.is_checked and not trial.rejection]
        leaders = sorted(sound, key=lambda t: t.seconds)[:_FINALISTS]
        finalists = [trial for trial in sound if trial is default or trial in leaders]
        self._time_in_turns(finalists)
        finalists.sort(key=lambda t: t.seconds / (_WORTHWHILE if t is default else 1))
        show("checking the winner")
        for trial in finalists:
            if trial is default or self._twin_passes(trial):
                return default, trial
        raise DeviceError(
            f"No schedule gave right results on {self._site.device.name}. If the inputs can give a "
            "NaN, pass others. If not, `attngen verify` shows what fails."
        )

    def _climb(self, best: Trial | None, show: Callable[[str], None]) -> None:
        tried = [trial.schedule for trial in self.trials]
        waiting = [schedule for schedule in self._candidates if schedule not in tried]
        total, workers = len(waiting) + len(tried), min(os.cpu_count() or 1, 16)
        pool = ThreadPoolExecutor(workers)
        try:
            while waiting and (left := self._deadline - time.monotonic()) > 0:
                show(f"{len(self.trials)} of {total} schedules tried")
                waiting.sort(key=partial(_distance, best.schedule if best else tried[0]))
                batch = [pool.submit(self._compiled, schedule) for schedule in waiting[:workers]]
                del waiting[:workers]
                # Nothing compiles during timing, where a busy host could pass for a slow kernel.
                wait(batch, timeout=min(left, threading.TIMEOUT_MAX))
                for compiled in batch:
                    if not compiled.done() or time.monotonic() > self._deadline:
                        return
                    best = self._better(best, compiled.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _time_in_turns(self, finalists: list[Trial]) -> None:
        rounds: list[list[float]] = []
        while len(finalists) > 1 and len(rounds) < _ROUNDS and time.monotonic() < self._end:
            rounds.append([self._time(trial, self._repeats(trial)) for trial in finalists])
        for index, trial in enumerate(finalists if rounds else ()):
            trial.seconds = statistics.median(times[index] for times in rounds)

    def _compiled(self, schedule: Schedule) -> Trial:
        try:
            if flaw := self._site.device.flaw_of(self._program(schedule)):
                return Trial(schedule, rejection=flaw)
            return Trial(schedule, self._kernel(self._spec, schedule))
        except Error as error:
            return Trial(schedule, rejection=str(error).splitlines()[0])

    def _program(self, schedule: Schedule) -> Program:
        if form := self._backward:
            return build_backward_program(self._spec, self._arch, schedule=schedule, **vars(form))
        return build_program(self._spec, self._arch, schedule)

    def _kernel(self, spec: Spec, schedule: Schedule) -> Kernel | BackwardKernel:
        return pinned_kernel(spec, self._site, schedule, self._backward)

    def _better(self, best: Trial | None, trial: Trial) -> Trial | None:
        self.trials.append(trial)
        if trial.rejection:
            return best
        to_beat = best.seconds if best else math.inf
        try:
            self._measure(trial, to_beat)
            return trial if trial.seconds < to_beat and self._passes(trial) else best
        except (UnsupportedError, DeviceError) as error:
            self._reject(trial, error)
        return best

    def _measure(self, trial: Trial, to_beat: float) -> None:
        trial.seconds = self._time(trial, 1)
        if trial.seconds < _HOPELESS * to_beat and (repeats := self._repeats(trial)) > 1:
            trial.seconds = self._time(trial, repeats)

    def _repeats(self, trial: Trial) -> int:
        affordable = _TIMING_SHARE * self._budget / max(trial.seconds, 1e-9)
        return max(int(min(affordable, _REPEATS)), 1)

    def _time(self, trial: Trial, repeats: int) -> float:
        assert trial.kernel is not None
        return self._workload.seconds(trial.kernel, repeats)

    def _passes(self, trial: Trial) -> bool:
        assert trial.kernel is not None
        right = self._workload.is_right(trial.kernel) and verify_each([trial.kernel], self._inputs)
        trial.is_checked, trial.rejection = True, None if right else "wrong results"
        return bool(right)

    def _twin_passes(self, trial: Trial) -> bool:
        """A result serves its spec with and without the log-sum-exp, which are two programs."""
        twin = replace(self._spec, takes=tuple({*self._spec.takes} ^ {"lse"}))
        try:
            if not verify_each([self._kernel(twin, trial.schedule)], self._inputs):
                trial.rejection = "wrong with lse" if "lse" in twin.takes else "wrong without lse"
        except (UnsupportedError, DeviceError) as error:
            self._reject(trial, error)
        return not trial.rejection

    def _reject(self, trial: Trial, error: Error) -> None:
        trial.rejection = str(error).splitlines()[0]
        # A lack of memory costs one candidate. A lost device fails here too, and ends the search.
        self._time(self.trials[0], 1)
