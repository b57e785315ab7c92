"""Programs loaded on a device, and which of them a call of attention or its gradients gets."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from attngen.base.errors import Error
from attngen.compiler.programs.attention import build_program
from attngen.compiler.programs.backward import build_backward_program
from attngen.dispatch.devices import Site
from attngen.dispatch.schedules import Winners, defaults, winner_for
from attngen.dispatch.stored import stored_program
from attngen.program import Program
from attngen.program.schedule import Schedule, Shape, leaves_kind_open
from attngen.runtime.launch import Launcher
from attngen.spec import Spec
from attngen.spec.gradients import BackwardForm

Schedules = tuple[Schedule, ...]
_MOST_CHOICES = 1024


@lru_cache(maxsize=256)
def load(build: Callable[..., Program], site: Site, **arguments: Any) -> Launcher:
    """The program that `build` makes for the site's arch."""
    program = partial(stored_program, build, arch=site.arch, **arguments)
    return Launcher(program(), site.device, partial(program, sliced=True))


@lru_cache(maxsize=64)
def load_together(
    spec: Spec,
    site: Site,
    backward: BackwardForm | None,
    needed: Schedules,
    winners: Schedules = (),
) -> dict[Schedule, Launcher]:
    """A winner that fails is left out, with a warning: the default can serve in its place."""

    def attempt(schedule: Schedule) -> Launcher | Error:
        try:
            if backward:
                form = vars(backward)
                return load(build_backward_program, site, spec=spec, schedule=schedule, **form)
            return load(build_program, site, spec=spec, wanted=schedule)
        except Error as error:
            if schedule in needed:
                raise
            return error

    schedules = list(dict.fromkeys(needed + winners))
    if len(schedules) == 1 or site.device.arch.target != "cuda":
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


class Repertoire:
    """The programs among which a spec's calls choose by their shape."""

    def __init__(
        self,
        spec: Spec,
        site: Site,
        wanted: Schedule,
        winners: Winners,
        backward: BackwardForm | None = None,
    ) -> None:
        self.spec, self.site, self.winners, self._wanted = spec, site, winners, wanted
        self._load = partial(load_together, spec, site, backward)
        is_open = leaves_kind_open(wanted) and not backward
        self._defaults = defaults(spec, site, wanted) if is_open else None
        self._packed = [f"cu_seqlens_{side}" in spec.takes for side in ("q", "kv")]
        self.launchers: dict[Schedule, Launcher] = {}
        self._chosen: dict[tuple[int, ...], Launcher] = {}

    def loaded(self) -> "Repertoire":
        """Loads every program that some shape would get, so that none waits later."""
        untuned = self._defaults
        needed = (*untuned.prefills, *untuned.decodes) if untuned else (self._wanted,)
        self.launchers |= self._load(needed, (*self.winners.values(),))
        self.winners = {bucket: s for bucket, s in self.winners.items() if s in self.launchers}
        return self

    def choose(self, batch: int, heads: int, q_len: int, kv_len: int) -> Launcher:
        """Packed sequences count by their mean length."""
        if self._packed[0]:
            q_len, kv_len = -(-q_len // batch), -(-kv_len // batch) if self._packed[1] else kv_len
        # Tiles and the tuner's buckets come in multiples of 16, so lengths in between choose alike.
        q_len += -q_len % 16 * (q_len > 16)
        sizes = batch or 1, heads, q_len, kv_len + -kv_len % 16 * (kv_len > 16)
        if (launcher := self._chosen.get(sizes)) is None:
            if len(self._chosen) >= _MOST_CHOICES:
                self._chosen.clear()
            launcher = self._chosen[sizes] = self.for_shape(Shape(*sizes))
        return launcher

    def for_shape(self, shape: Shape) -> Launcher:
        untuned = self._defaults
        if self.winners and (winner := winner_for(self.spec, shape, self.winners)):
            if winner not in self.launchers:
                self.launchers |= self._load((), (winner,))
            if winner in self.launchers:
                return self.launchers[winner]
        schedule = untuned.for_shape(shape) if untuned else self._wanted
        if (launcher := self.launchers.get(schedule)) is None:
            # Those of a kind compile all at once, so that no other length will wait.
            kinds = (untuned.prefills_for(shape), untuned.decodes) if untuned else ()
            self.launchers |= self._load(next((x for x in kinds if schedule in x), (schedule,)))
        return launcher or self.launchers[schedule]
