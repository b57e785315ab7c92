"""The command that checks a kernel, or every family."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from attngen.api import attention as api
from attngen.api import verify as verification
from attngen.api.kernel import kernels_to_check
from attngen.base import files
from attngen.base.errors import InputError
from attngen.calls.backward import read_form
from attngen.cli import EXIT_CHECK_FAILED
from attngen.cli.array_files import read_tables
from attngen.cli.flags import backward_flags, inputs_flag, json_flag, kernel_flags
from attngen.cli.request import backward_options, read_flags

_SUITE_FLAGS = ("only", "draws", "jobs")


@click.command()
@kernel_flags
@backward_flags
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
    spec, placement = request.spec, request.placement
    tables, options = read_tables(inputs, spec), backward_options(flags)
    # The flags of a schedule are for the kernel that is checked.
    kernel = api.compile(spec, **placement | ({"schedule": None} if options["backward"] else {}))
    form = read_form(spec, kernel.target, **options)
    kernels = kernels_to_check(kernel, form, placement["schedule"])
    click.echo(repr(kernels[0]), err=True)
    report = verification.verify_each(kernels, tables)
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
