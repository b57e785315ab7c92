"""The command that times a kernel."""

from pathlib import Path
from typing import Any

import click

from attngen.api import verify as verification
from attngen.api.kernel import pinned_kernel
from attngen.base import files
from attngen.calls.backward import read_form
from attngen.cli import EXIT_CHECK_FAILED
from attngen.cli.array_files import read_tables
from attngen.cli.flags import backward_flags, inputs_flag, json_flag, kernel_flags, shape_flags
from attngen.cli.request import backward_options, read_flags, shape_from
from attngen.dispatch.devices import place
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.schedules import winners_for
from attngen.program.schedule import Schedule
from attngen.tuning.workload import workload_for


@click.command()
@kernel_flags
@backward_flags
@shape_flags
@click.option("--repeats", type=click.IntRange(1, 1000), default=10, show_default=True)
@inputs_flag
@json_flag
def bench(repeats: int, inputs: Path | None, as_json: bool, **flags: Any) -> None:
    """Time the kernel that a call of this shape would run, after checking its output."""
    request = read_flags(flags)
    spec, schedule = request.spec, request.placement["schedule"]
    shape, tables = shape_from(spec, flags), read_tables(inputs, spec)
    site = place(None, flags["target"], flags["arch"])
    form = read_form(spec, site.arch.target, **backward_options(flags))
    repertoire = Repertoire(spec, site, schedule, winners_for(spec, site, schedule, form), form)
    program = repertoire.for_shape(shape).program
    kernel = pinned_kernel(spec, site, Schedule(**program.manifest["schedule"]), form)
    click.echo(repr(kernel), err=True)
    workload = workload_for(spec, site, shape, tables, form)
    if not (verification.verify_each([kernel], tables) and workload.is_right(kernel)):
        click.echo("The kernel's output is wrong, so it was not timed.", err=True)
        raise SystemExit(EXIT_CHECK_FAILED)
    seconds = workload.seconds(kernel, repeats)
    figures = {"ms": seconds * 1e3, "tflops": workload.flops / seconds / 1e12}
    if as_json:
        result = {"target": site.arch.target, "schedule": program.manifest["schedule"]}
        click.echo(files.format_json(result | shape._asdict() | figures))
    else:
        sizes = ", ".join(f"{name} {size}" for name, size in shape._asdict().items())
        click.echo(f"{sizes}: {figures['ms']:.4g} ms, {figures['tflops']:.3g} TFLOP/s")
