"""Commands that start from a spec: emit, verify and bench."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from attngen import api, files, verification
from attngen.benchmark import Workload
from attngen.cli.flags import inputs_flag, json_flag, kernel_flags, shape_flags
from attngen.cli.npz import read_npz
from attngen.cli.request import Request, read_flags, read_layer_kinds, shape_from
from attngen.emission import build_program
from attngen.errors import InputError
from attngen.placement import place, usable_arch
from attngen.program import Program
from attngen.schedule import Schedule, chosen_fields, leaves_kind_open
from attngen.selection import suits_decoding, tuned_schedules, winner_for

EXIT_CHECK_FAILED = 1


@click.command()
@kernel_flags
@click.option("-o", "--output", type=Path, metavar="DIR", help="Write source and manifest here.")
@click.option("--tuned", is_flag=True, help="Use this device's tuning result for the shape below.")
@shape_flags
def emit(output: Path | None, **flags: Any) -> None:
    """Print a kernel's source. Needs no device, but for --tuned.

    With --config and -o but no --layer, writes one kernel for each kind of layer.
    """
    if output is None:
        click.echo(_emitted(read_flags(flags), flags).source, nl=False)
        return
    requests = read_layer_kinds(flags)
    programs = {name: _emitted(request, flags) for name, request in requests.items()}
    for name, program in programs.items():
        path, layers = program.save(output, name=name), ", ".join(map(str, requests[name].layers))
        click.echo(f"Wrote {path} and {path}.json{layers and f', for layers {layers}'}", err=True)


@click.command()
@kernel_flags
@inputs_flag
@json_flag
def verify(inputs: Path | None, as_json: bool, **flags: Any) -> None:
    """Compile a kernel, launch it on hard inputs, and compare with the oracle."""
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
        schedule = (None if schedule.k_rotation else _winner(request, flags)) or untuned
    kernel = api.compile(spec, **request.placement | {"schedule": schedule})
    click.echo(repr(kernel), err=True)
    workload = Workload(spec, kernel.target, shape, tables)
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


def _winner(request: Request, flags: dict[str, Any]) -> Schedule | None:
    device, limit = place(None, flags["target"], flags["arch"])
    spec = request.spec
    return winner_for(spec, shape_from(spec, flags), tuned_schedules(spec, device, limit))


def _emitted(request: Request, flags: dict[str, Any]) -> Program:
    if not flags["tuned"]:
        return api.emit(request.spec, **request.placement)
    if chosen := chosen_fields(request.placement["schedule"]):
        raise InputError(f"--tuned chooses {', '.join(chosen)} itself. Leave that flag out.")
    if (schedule := _winner(request, flags)) is None:
        raise InputError(
            "No tuning result is stored for this device, spec and shape. "
            "Run `attngen autotune` with the same flags first."
        )
    return build_program(
        request.spec, usable_arch(*place(None, flags["target"], flags["arch"])), schedule
    )
