"""The commands that check and time a kernel."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from attngen import api, files, verification
from attngen.benchmark import Workload
from attngen.cli.flags import inputs_flag, json_flag, kernel_flags, shape_flags
from attngen.cli.npz import read_npz
from attngen.cli.request import read_flags, shape_from, stored_winner
from attngen.errors import InputError
from attngen.kernel import device_of_kernel
from attngen.schedule import leaves_kind_open
from attngen.selection import suits_decoding

EXIT_CHECK_FAILED = 1
_SUITE_FLAGS = ("only", "draws", "jobs")


@click.command()
@kernel_flags
@inputs_flag
@click.option("--all", "whole_suite", is_flag=True, help="Run the conformance suite instead.")
@click.option("--only", metavar="CASE", multiple=True, help="With --all: a case, group or pattern.")
@click.option(
    "--draws", type=click.IntRange(0, 10**6), metavar="N",
    help="With --all: random kernels, of 5 cases each.  [default: 10 a family]",
)  # fmt: skip
@click.option(
    "--jobs", type=click.IntRange(1, 60), metavar="N",
    help="With --all: processes.  [default: up to 4]",
)  # fmt: skip
@json_flag
def verify(whole_suite: bool, as_json: bool, **flags: Any) -> None:
    """Compile a kernel, launch it on hard inputs, and compare with the oracle.

    With --all, test every kernel family on this machine, and print a report for a bug.
    """
    given = [name for name, value in flags.items() if value not in (None, ())]
    if whole_suite:
        if unused := [name for name in given if name not in (*_SUITE_FLAGS, "target", "family")]:
            flag = unused[0].replace("_", "-")
            raise InputError(f"--all brings its own kernels, so --{flag} has no meaning beside it.")
        _verify_all(as_json, flags)
    elif unused := [name for name in given if name in _SUITE_FLAGS]:
        raise InputError(f"--{unused[0]} is for the conformance suite. Pass --all too.")
    else:
        _verify_kernel(flags.pop("inputs"), as_json, flags)


def _verify_all(as_json: bool, flags: dict[str, Any]) -> None:
    # The suite is large, and no other command should wait for its import.
    from attngen.cli.conformance import run_suite  # noqa: PLC0415
    from attngen.conformance.report import report_text  # noqa: PLC0415

    report = run_suite(**{name: flags[name] for name in ("target", "family", *_SUITE_FLAGS)})
    click.echo(files.format_json(report) if as_json else report_text(report))
    if not report["ok"]:
        raise SystemExit(EXIT_CHECK_FAILED)


def _verify_kernel(inputs: Path | None, as_json: bool, flags: dict[str, Any]) -> None:
    request = read_flags(flags)
    tables = read_npz(inputs) if inputs else None
    kernel = api.compile(request.spec, **request.placement)
    click.echo(repr(kernel), err=True)
    report = verification.verify(kernel, inputs=tables)
    if as_json:
        checks = [
            asdict(check)
            | {"ok": check.ok, "share": check.share if math.isfinite(check.share) else None}
            for check in report.checks
        ]
        click.echo(files.format_json({"ok": report.ok, "checks": checks}))
    else:
        click.echo(str(report))
    if not report.ok:
        raise SystemExit(EXIT_CHECK_FAILED)


@click.command()
@kernel_flags
@shape_flags
@click.option("--repeats", type=click.IntRange(1, 1000), default=10, show_default=True)
@inputs_flag
@json_flag
def bench(repeats: int, inputs: Path | None, as_json: bool, **flags: Any) -> None:
    """Time a kernel on the device, after checking its output. It uses any tuning result."""
    request, tables = read_flags(flags), read_npz(inputs) if inputs else None
    spec, schedule = request.spec, request.placement["schedule"]
    shape = shape_from(spec, flags)
    if leaves_kind_open(schedule):
        untuned = replace(schedule, decode=suits_decoding(spec, shape))
        schedule = (None if schedule.k_rotation else stored_winner(request, flags)) or untuned
    kernel = api.compile(spec, **request.placement | {"schedule": schedule})
    click.echo(repr(kernel), err=True)
    workload = Workload(spec, device_of_kernel(kernel), shape, tables)
    if not (verification.verify(kernel, inputs=tables) and workload.is_right(kernel)):
        click.echo("The kernel's output is wrong, so it was not timed.", err=True)
        raise SystemExit(EXIT_CHECK_FAILED)
    seconds = workload.seconds(kernel, repeats)
    figures = {"ms": seconds * 1e3, "tflops": workload.flops / seconds / 1e12}
    if as_json:
        result = {"target": kernel.target, "schedule": kernel.program.manifest["schedule"]}
        click.echo(files.format_json(result | shape._asdict() | figures))
    else:
        sizes = ", ".join(f"{name} {size}" for name, size in shape._asdict().items())
        click.echo(f"{sizes}: {figures['ms']:.4g} ms, {figures['tflops']:.3g} TFLOP/s")
