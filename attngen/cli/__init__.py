"""The `attngen` command."""

from typing import Any

import click

from attngen.cli import arrays, emit, kernels, machine, mask, tuning
from attngen.errors import Error, InputError

EXIT_BAD_INPUT, EXIT_UNSUPPORTED = 2, 3


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (Error, MemoryError) as error:
            click.echo(f"Error: {str(error) or 'out of memory.'}", err=True)
            ctx.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_UNSUPPORTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="attngen")
def main() -> None:
    """Compile attention variants to WGSL and CUDA kernels.

    Exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 unsupported or no device.
    """


for _command in (
    emit.emit,
    kernels.verify,
    kernels.bench,
    arrays.run,
    mask.mask,
    tuning.autotune,
    tuning.tuned,
    machine.devices,
    machine.setup_cpu,
):
    main.add_command(_command)
