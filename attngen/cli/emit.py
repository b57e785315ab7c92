"""The command that writes source."""

from pathlib import Path
from typing import Any

import click

from attngen import api
from attngen.cli.flags import kernel_flags, shape_flags
from attngen.cli.request import Request, read_flags, read_layer_kinds, stored_winner
from attngen.emission import build_program
from attngen.errors import InputError
from attngen.placement import place, usable_arch
from attngen.program import Program
from attngen.schedule import chosen_fields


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


def _emitted(request: Request, flags: dict[str, Any]) -> Program:
    if not flags["tuned"]:
        return api.emit(request.spec, **request.placement)
    if chosen := chosen_fields(request.placement["schedule"]):
        raise InputError(f"--tuned chooses {', '.join(chosen)} itself. Leave that flag out.")
    if (schedule := stored_winner(request, flags)) is None:
        raise InputError(
            "No tuning result is stored for this device, spec and shape. "
            "Run `attngen autotune` with the same flags first."
        )
    return build_program(
        request.spec, usable_arch(*place(None, flags["target"], flags["arch"])), schedule
    )
