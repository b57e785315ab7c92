"""Commands that start from a spec: emit, verify and bench."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from attngen import api, benchmark, files, verification
from attngen.cli.flags import inputs_flag, json_flag, kernel_flags
from attngen.cli.npz import read_npz
from attngen.cli.request import read_flags, read_layer_kinds
from attngen.kernel import DECODE_QUERIES
from attngen.schedule import leaves_kind_open

EXIT_CHECK_FAILED = 1
_COUNT = click.IntRange(min=1)


@click.command()
@kernel_flags
@click.option("-o", "--output", type=Path, metavar="DIR", help="Write source and manifest here.")
def emit(output: Path | None, **flags: Any) -> None:
    """Print a kernel's source. Needs no device.

    With --config and -o but no --layer, writes one kernel for each kind of layer.
    """
    if output is None:
        request = read_flags(flags)
        click.echo(api.emit(request.spec, **request.placement).source, nl=False)
        return
    requests = read_layer_kinds(flags)
    programs = {name: api.emit(r.spec, **r.placement) for name, r in requests.items()}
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
@click.option("--batch", type=_COUNT, default=1, show_default=True)
@click.option("--heads", type=_COUNT, help="Query heads.  [default: 8 for each of a group]")
@click.option("--q-len", type=_COUNT, default=1024, show_default=True)
@click.option("--kv-len", type=_COUNT, help="[default: the query length]")
@click.option("--repeats", type=click.IntRange(1, 1000), default=10, show_default=True)
@inputs_flag
@json_flag
def bench(
    batch: int,
    heads: int | None,
    q_len: int,
    kv_len: int | None,
    repeats: int,
    inputs: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Time a kernel on the device, after checking its output."""
    request = read_flags(flags)
    spec, tables = request.spec, read_npz(inputs) if inputs else None
    heads = heads or 8 * spec.q_heads_per_kv
    shape = dict(batch=batch, heads=heads, q_len=q_len, kv_len=kv_len or q_len)
    schedule = request.placement["schedule"]
    if leaves_kind_open(schedule):
        schedule = replace(schedule, decode=q_len <= DECODE_QUERIES)
    kernel = api.compile(spec, **request.placement | {"schedule": schedule})
    click.echo(repr(kernel), err=True)
    timing = benchmark.measure(kernel, **shape, inputs=tables, repeats=repeats)
    if timing is None:
        click.echo("The kernel's output is wrong, so it was not timed.", err=True)
        raise SystemExit(EXIT_CHECK_FAILED)
    milliseconds, teraflops = timing.seconds * 1e3, timing.flops / timing.seconds / 1e12
    if as_json:
        result = {"target": kernel.target, "schedule": kernel.program.manifest["schedule"]}
        click.echo(files.format_json(result | shape | {"ms": milliseconds, "tflops": teraflops}))
    else:
        sizes = ", ".join(f"{name} {size}" for name, size in shape.items())
        click.echo(f"{sizes}: {milliseconds:.4g} ms, {teraflops:.3g} TFLOP/s")
