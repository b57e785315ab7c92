"""Find the fastest schedule for a spec and a shape, on the device at hand."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from attngen.api.attending import forget_replays
from attngen.api.backward import BACKWARD
from attngen.api.compiling import compilable
from attngen.base import checks
from attngen.calls.backward import read_form
from attngen.dispatch import tuned
from attngen.dispatch.devices import place
from attngen.dispatch.schedules import tuned_schedules, tuning_key, winner_for
from attngen.program.arch import ArchChoice
from attngen.program.schedule import Schedule
from attngen.spec import Spec, as_spec
from attngen.tuning.report import print_table, progress
from attngen.tuning.search import Search
from attngen.tuning.workload import read_shape

__all__ = ["autotune"]


class NotStoredWarning(UserWarning):
    """The result will not outlast the process."""


@compilable
def autotune(
    spec: Spec,
    *,
    shape: Mapping[str, int],
    target: str | None = None,
    arch: ArchChoice = None,
    inputs: Mapping[str, Any] | None = None,
    budget: float = 30,
    force: bool = False,
    verbose: bool = False,
    backward: bool = False,
    wrt: Iterable[str] = (),
    deterministic: bool = False,
) -> Schedule:
    """The fastest schedule found, which later calls of about this shape use by themselves.

    It runs on arrays of its own, and checks a schedule against the oracle before that may win.

    Args:
        shape: `batch`, `heads`, `q_len` and `kv_len`.
        inputs: Tables for the spec's functions. Those left out are filled with small random values.
        budget: Seconds after which no further candidate is started.
        force: Search even if a result is stored. That one competes, and stays unless beaten.
        verbose: Show progress and the table of candidates on stderr.
        backward: Tune the gradients instead, for calls with this `wrt` and `deterministic`.
    """
    sizes = read_shape(as_spec(spec), shape)
    budget = checks.positive("budget", budget)
    site = place(None, target, arch)
    form = read_form(spec, site.arch.target, backward, wrt, deterministic)
    stored = winner_for(spec, sizes, tuned_schedules(spec, site, form))
    if stored and not force:
        if verbose:
            notice = "This result was stored earlier. Use force (--force) to search again."
            print(notice, file=sys.stderr)
        return stored

    with progress(budget) if verbose else contextlib.nullcontext(lambda text: None) as show:
        search = Search(spec, site, sizes, inputs, budget, form)
        default, best = search.run(show, stored)
    if verbose:
        print_table(search.trials, default, best)
    if search.was_cut_short:
        message = f"The {budget:g} s ran out before a second schedule was tried. Raise the budget."
        warnings.warn(message, NotStoredWarning, stacklevel=3)
        return best.schedule
    key, bucket = tuning_key(spec, site, form), tuned.bucket_of(*sizes)
    entry = tuned.Entry(key, bucket, best.schedule, best.seconds, default.seconds)
    if problem := tuned.save(entry):
        message = f"The tuning result could not be stored: {problem}. Set ATTNGEN_CACHE_DIR."
        warnings.warn(message, NotStoredWarning, stacklevel=3)
    forget_replays()
    BACKWARD.forget()
    return best.schedule
