"""Find the fastest schedule for a spec and a shape, on the device at hand."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from attngen import checks, tuning_store
from attngen.api import forget_replays
from attngen.arch import ArchChoice
from attngen.benchmark import Shape, read_shape
from attngen.kernel import tuned_schedules
from attngen.placement import place, usable_arch
from attngen.schedule import Schedule
from attngen.spec import Spec, as_spec
from attngen.tuning.report import print_table, progress
from attngen.tuning.search import Search

__all__ = ["autotune"]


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
) -> Schedule:
    """The fastest schedule found, which later calls of about this shape use by themselves.

    It runs on arrays of its own, and checks a schedule against the oracle before that may win.

    Args:
        shape: `batch`, `heads`, `q_len` and `kv_len`.
        inputs: Tables for the spec's functions. Those left out are filled with small random values.
        budget: Seconds after which no further candidate is started.
        force: Search even if a result is stored.
        verbose: Show progress and the table of candidates on stderr.
    """
    sizes: Shape = read_shape(as_spec(spec), shape)
    budget = checks.positive("budget", budget)
    device, limit = place(None, target, arch)
    bucket = tuning_store.bucket_of(**sizes._asdict())
    if not force and (stored := tuned_schedules(spec, device, limit).get(bucket)):
        return stored

    with progress(budget) if verbose else contextlib.nullcontext(lambda text: None) as show:
        search = Search(spec, device, limit, sizes, inputs, budget)
        default, best = search.run(show)
    if verbose:
        print_table(search.trials, default, best)
    key = tuning_store.key_of(device.name, device.driver, usable_arch(device, limit), spec)
    entry = tuning_store.Entry(key, bucket, best.schedule, best.seconds, default.seconds)
    if problem := tuning_store.save(entry):
        message = f"The tuning result serves this process, but could not be stored: {problem}"
        warnings.warn(message, stacklevel=2)
    forget_replays()
    return best.schedule
