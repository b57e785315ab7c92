"""`attngen verify --all`: the conformance suite on this machine's devices."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import click

from attngen.base import checks
from attngen.base.errors import DeviceError, InputError, UnsupportedError
from attngen.conformance.report import Record, build_report
from attngen.conformance.subject import SUBJECTS, Subject
from attngen.conformance.tasks import Outcome, obstacle, select
from attngen.conformance.workers import run_tasks
from attngen.runtime import open_device

# Each process holds its own context on the GPU, of some hundreds of megabytes.
_DEFAULT_JOBS = 4
_LOG_SECONDS = 15


def run_suite(
    target: str | None, family: str | None, only: Sequence[str], draws: int | None, jobs: int | None
) -> Record:
    subjects, obstacles = _usable(_wanted(target, family))
    tasks = select(subjects, only, draws)
    if not tasks:
        raise InputError("These flags leave nothing to run. Widen --only, --family or --draws.")
    outcomes = []
    jobs = jobs or min(os.cpu_count() or 1, _DEFAULT_JOBS)
    # What was found before a Ctrl-C is still worth its report.
    with contextlib.suppress(KeyboardInterrupt), _progress(len(tasks)) as show:
        for outcome in run_tasks(tasks, jobs):
            outcomes.append(outcome)
            show(outcome)
    return build_report(subjects, obstacles, tasks, outcomes)


def _wanted(target: str | None, family: str | None) -> list[Subject]:
    subjects = [subject for subject in SUBJECTS.values() if target in (None, subject.target)]
    if family is None:
        return subjects
    by_family = {subject.family.name: subject for subject in subjects if subject.family}
    return [by_family[checks.one_of("--family", family, by_family)]]


def _usable(wanted: list[Subject]) -> tuple[list[Subject], dict[str, str]]:
    """Those that can run here, and why the others cannot: once for a target that has no device."""
    obstacles = {}
    for target in dict.fromkeys(subject.target for subject in wanted):
        try:
            open_device(target)
        except DeviceError as error:
            obstacles[target] = str(error)
    with_device = [subject for subject in wanted if subject.target not in obstacles]
    obstacles |= {subject.name: why for subject in with_device if (why := obstacle(subject))}
    usable = [subject for subject in with_device if subject.name not in obstacles]
    if not usable:
        reasons = "".join(f"\n  {name}: {why}" for name, why in obstacles.items())
        raise UnsupportedError(f"There is nothing here to run the suite on.{reasons}")
    return usable, obstacles


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[Outcome], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    from rich import console, progress  # noqa: PLC0415

    stderr = console.Console(file=sys.stderr)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    done, logged = 0, time.monotonic()
    click.echo(f"Running {total} cases and draws.", err=True)
    with progress.Progress(*columns, console=stderr, disable=not stderr.is_terminal) as bar:
        suite = bar.add_task("", total=total)

        def show(outcome: Outcome) -> None:
            nonlocal done, logged
            done += 1
            bar.advance(suite)
            if outcome.status == "failed":
                stderr.out(f"FAILED: {outcome.task.command}", highlight=False)
            if not stderr.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                stderr.out(f"{done} of {total}", highlight=False)

        yield show
