"""Programs loaded on a device, and which of them a call gets."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

from attngen.base.errors import Error
from attngen.dispatch.devices import usable_arch
from attngen.dispatch.schedules import Winners, default_for, defaults, winner_for, winners_for
from attngen.dispatch.stored import stored_program
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, Shape, leaves_kind_open
from attngen.runtime.device import Device
from attngen.runtime.launch import Launcher
from attngen.spec import Spec

Schedules = tuple[Schedule, ...]


@lru_cache(maxsize=256)
def load(spec: Spec, device: Device, limit: Arch | None, schedule: Schedule) -> Launcher:
    build = partial(stored_program, spec, usable_arch(device, limit), schedule)
    return Launcher(build(), device, partial(build, sliced=True))


@lru_cache(maxsize=64)
def load_together(
    spec: Spec, device: Device, limit: Arch | None, needed: Schedules, winners: Schedules = ()
) -> dict[Schedule, Launcher]:
    """A winner that fails is left out, with a warning: the default can serve in its place."""

    def attempt(schedule: Schedule) -> Launcher | Error:
        try:
            return load(spec, device, limit, schedule)
        except Error as error:
            if schedule in needed:
                raise
            return error

    schedules = list(dict.fromkeys(needed + winners))
    if len(schedules) == 1 or device.arch.target != "cuda":
        outcomes = list(map(attempt, schedules))
    else:
        # NVRTC runs without the interpreter's lock, so this takes little longer than one.
        with ThreadPoolExecutor(len(schedules)) as pool:
            outcomes = list(pool.map(attempt, schedules))
    launchers = {}
    for schedule, outcome in zip(schedules, outcomes, strict=True):
        if isinstance(outcome, Error):
            warnings.warn(
                f"The tuned {schedule} cannot be loaded, so the default runs in its place. "
                f"Tune again with force, or run `attngen tuned clear`. The cause: {outcome}",
                stacklevel=1,
            )
        else:
            launchers[schedule] = outcome
    return launchers


def load_for_shape(
    spec: Spec, device: Device, limit: Arch | None, wanted: Schedule, shape: Shape
) -> Launcher:
    """Compiles the default prefill kernels all at once, so that no other length will wait."""
    winner = winner_for(spec, shape, winners_for(spec, device, limit, wanted))
    if winner and (loaded := load_together(spec, device, limit, (), (winner,))):
        return loaded[winner]
    schedule = default_for(spec, device, limit, wanted, shape)
    prefills = defaults(spec, device, limit, wanted).prefills if leaves_kind_open(wanted) else ()
    together = prefills if schedule in prefills else (schedule,)
    return load_together(spec, device, limit, together)[schedule]


class Repertoire:
    """Every program that some shape would get, loaded at once so that none waits later."""

    def __init__(
        self, spec: Spec, device: Device, limit: Arch | None, wanted: Schedule, winners: Winners
    ) -> None:
        self.spec, self._device, self._limit, self._wanted = spec, device, limit, wanted
        needed: Schedules = (wanted,)
        if leaves_kind_open(wanted):
            untuned = defaults(spec, device, limit, wanted)
            needed = (*untuned.prefills, untuned.decode)
        self.launchers = load_together(spec, device, limit, needed, tuple(winners.values()))
        self.winners = {bucket: s for bucket, s in winners.items() if s in self.launchers}

    def for_shape(self, shape: Shape) -> Launcher:
        winner = winner_for(self.spec, shape, self.winners)
        return self.launchers[
            winner or default_for(self.spec, self._device, self._limit, self._wanted, shape)
        ]
