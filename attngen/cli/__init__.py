"""The `attngen` command."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import click

from attngen.base.errors import Error, InputError

EXIT_CHECK_FAILED, EXIT_BAD_INPUT, EXIT_UNSUPPORTED = 1, 2, 3
_MODULES = {
    "emit": "emit",
    "model": "model",
    "verify": "verify",
    "bench": "bench",
    "run": "run",
    "mask": "mask",
    "autotune": "tuning",
    "tuned": "tuning",
    "devices": "machine",
    "setup-cpu": "machine",
}


class _LazyCommands(Mapping[str, click.Command]):
    """Imports a command when it is asked for, so that `emit` does not wait for the others."""

    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


def _explained(error: click.NoSuchOption) -> click.UsageError:
    """click would offer --softcap for --softmax-scale."""
    from attngen.base import checks  # noqa: PLC0415

    params = error.ctx.command.get_params(error.ctx) if error.ctx else []
    flags = {_key(flag): flag for p in params for flag in (*p.opts, *p.secondary_opts)}
    hint = checks.key_hint(_key(error.option_name), flags, flags.__getitem__)
    return click.UsageError(f"No such option: {error.option_name}.{hint}", error.ctx)


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            raise _explained(error) from None
        except BrokenPipeError:
            raise  # click ends quietly, as `attngen emit | head` needs.
        except OSError as error:  # Such as a full disk behind stdout.
            click.echo(f"Error: {error}", err=True)
            ctx.exit(EXIT_BAD_INPUT)
        except (Error, MemoryError) as error:
            click.echo(f"Error: {str(error) or 'out of memory.'}", err=True)
            ctx.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_UNSUPPORTED)


@click.group(
    cls=_Commands,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="attngen")
def main() -> None:
    """Compile attention variants to WGSL and CUDA kernels.

    Exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 unsupported or no device.
    """
