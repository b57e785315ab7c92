"""The report of a run. It is meant for a public bug, so it names no path, user or host."""

import contextlib
import getpass
import platform
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from attngen.conformance.subject import Subject
from attngen.conformance.tasks import Outcome, Task
from attngen.program.arch import offers_text
from attngen.runtime.device import device_record

REPORT_VERSION = 1
_PACKAGES = (
    *("attngen", "numpy", "wgpu", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
)
_COLUMNS = ("passed", "failed", "refused", "random_passed", "random_failed")
_SHOWN_FAILURES, _MESSAGE_LINES, _LINE_LENGTH = 12, 12, 700
_PATH = re.compile(r"(?<![\w)\]])(?:[A-Za-z]:|~)?[\\/]+[\w.~-]+[\\/][^\s'\"]*")

Record = dict[str, Any]


def build_report(
    subjects: Sequence[Subject],
    obstacles: Mapping[str, str],
    tasks: Sequence[Task],
    outcomes: Sequence[Outcome],
) -> Record:
    """`subjects` ran, and those in `obstacles` could not. Tasks with no outcome were cut off."""
    counts = {subject.name: Counter[str]() for subject in subjects}
    for outcome in outcomes:
        column = outcome.status if outcome.task.seed is None else f"random_{outcome.status}"
        counts[outcome.task.subject][column] += outcome.task.cases
    order = {task: place for place, task in enumerate(tasks)}
    failures = sorted((o for o in outcomes if o.status == "failed"), key=lambda o: order[o.task])
    return {
        "version": REPORT_VERSION,
        "ok": not failures and len(outcomes) == len(tasks),
        "unfinished": len(tasks) - len(outcomes),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": _versions(),
        "devices": list(map(device_record, dict.fromkeys(s.device for s in subjects))),
        "families": {name: {c: n[c] for c in _COLUMNS} for name, n in counts.items() if n},
        "not_run": {name: _brief(reason) for name, reason in obstacles.items()},
        "failures": [
            {
                "family": outcome.task.subject,
                "case": outcome.task.case,
                "message": _brief(outcome.message),
                "command": outcome.task.command,
            }
            for outcome in failures
        ],
    }


def report_text(report: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = [f"{versions}, on {report['system']}"]
    for device in report["devices"]:
        facts = (device["name"], device["driver"], offers_text(device["arch"]))
        lines.append(f"{device['arch']['target']}: {'; '.join(facts)}")
    lines += [f"not run, {name}: {reason}" for name, reason in report["not_run"].items()]
    lines += ["", *_table(report["families"])]

    failures = report["failures"]
    for failure in failures[:_SHOWN_FAILURES]:
        lines += ["", f"FAILED: {failure['command']}", textwrap.indent(failure["message"], "    ")]
    if len(failures) > _SHOWN_FAILURES:
        lines += ["", f"There are {len(failures) - _SHOWN_FAILURES} more. --json lists them all."]
    if report["unfinished"]:
        lines += ["", f"Interrupted, with {report['unfinished']} still to run."]
    return "\n".join([*lines, "", "All passed." if report["ok"] else "Not passed."])


def _table(families: Mapping[str, Mapping[str, int]]) -> list[str]:
    totals = {column: sum(row[column] for row in families.values()) for column in _COLUMNS}
    titles = {column: column.replace("_", " ") for column in _COLUMNS}
    rows: dict[str, Mapping[str, object]] = {"cases": titles, **families, "total": totals}
    width = max(map(len, rows))
    return [
        f"{name:{width}}" + "".join(f"  {row[column]:>{len(column)}}" for column in _COLUMNS)
        for name, row in rows.items()
    ]


def _versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {"Python": platform.python_version()}


def _brief(message: str) -> str:
    lines = [line[:_LINE_LENGTH] for line in anonymous(message).splitlines() if line.strip()]
    return "\n".join(lines[:_MESSAGE_LINES] + ["..."] * (len(lines) > _MESSAGE_LINES))


def anonymous(text: str) -> str:
    """Drivers and libraries put paths into their errors, and paths hold names."""
    with contextlib.suppress(RuntimeError):
        # It may hold a space, at which the pattern for paths would stop.
        if len(home := str(Path.home())) > 1:
            text = text.replace(home, "/home/user")
    text = _PATH.sub("<path>", text)
    names = [platform.node()]
    with contextlib.suppress(KeyError, OSError, ImportError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text)
    return text
