"""The flags that commands share. Each has the name and the meaning of a Spec or Schedule field."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from attngen import checks, files
from attngen.arch import TARGETS
from attngen.dtypes import KERNEL_DTYPES
from attngen.errors import Error, InputError
from attngen.schedule import Schedule
from attngen.spec import LAYOUTS, TAKES, Spec

Command = Callable[..., Any]


def _window(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    try:
        parts = [part.strip().lower() for part in text.split(",")]
        distances = [None if part in ("none", "") else int(part) for part in parts]
    except ValueError:
        raise click.BadParameter(
            f"write LEFT,RIGHT with integers or `none`, not {text!r}"
        ) from None
    # One number goes on to Spec, whose refusal explains the choice.
    return distances[0] if len(distances) == 1 else distances


def _names(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> object:
    return [name.strip() for text in texts for name in text.split(",")] or None


def _q_offset(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    return int(text) if text and text.removeprefix("-").isdecimal() else text


_FLAGS = (
    click.option("--spec", metavar="FILE.json|FILE.py:NAME", help="Start from a spec or manifest."),
    click.option("--head-dim", type=int, help="From 1 to 512.  [default: 64]"),
    click.option("--v-head-dim", type=int, help="[default: the head size]"),
    click.option("--dtype", type=click.Choice(KERNEL_DTYPES), help="[default: float32]"),
    click.option("--layout", type=click.Choice(LAYOUTS), help="[default: bhsd]"),
    click.option("--q-heads-per-kv", type=int, help="Query heads that share a KV head."),
    click.option("--scale", type=float, help="[default: head_dim ** -0.5]"),
    click.option("--causal/--no-causal", default=None, help="Hide keys after the query."),
    click.option(
        "--window", metavar="LEFT,RIGHT", callback=_window, help="Inclusive distances, or `none`."
    ),
    click.option("--softcap", type=float, help="Cap scores with tanh."),
    click.option("--sinks/--no-sinks", default=None, help="Take one more logit for each head."),
    click.option(
        "--takes", metavar="NAMES", multiple=True, callback=_names, help=f"Of {', '.join(TAKES)}."
    ),
    click.option("--target", type=click.Choice(TARGETS)),
    click.option(
        "--arch", metavar="NAME|FILE", help="Use no more than portable, desktop, sm_80, sm_90 or "
        "a file from `devices --json` offers.",
    ),
    click.option("--family", help="The kernel family."),
    click.option("--tile-q", type=int, help="Query rows in a tile."),
    click.option("--tile-kv", type=int, help="Keys in a tile."),
    click.option("--threads", type=int, help="Threads in a block or workgroup."),
    click.option("--lanes", type=int, help="Threads that share a row."),
    click.option("--stages", type=int, help="Key tiles in flight."),
)  # fmt: skip

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
q_offset_flag = click.option(
    "--q-offset", metavar="N|end", callback=_q_offset, help="First query's place.  [default: end]"
)
inputs_flag = click.option(
    "--inputs", type=Path, metavar="FILE.npz", help="The spec's tables.  [default: random]"
)


def kernel_flags(command: Command) -> Command:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


@dataclass(frozen=True)
class Request:
    fields: dict[str, Any]
    """The Spec fields that a file or a flag has set."""
    placement: dict[str, Any]
    """target, arch and schedule."""

    @property
    def spec(self) -> Spec:
        return Spec(**self.fields)


def read_flags(flags: dict[str, Any]) -> Request:
    given = {name: value for name, value in flags.items() if value is not None}

    def among(record: type) -> dict[str, Any]:
        return {field.name: given[field.name] for field in fields(record) if field.name in given}

    base = _read_spec(given["spec"]) if "spec" in given else {}
    if base and base["v_head_dim"] == base["head_dim"] and "head_dim" in given:
        del base["v_head_dim"]
    placement = {"target": flags["target"], "arch": flags["arch"]}
    return Request(base | among(Spec), placement | {"schedule": Schedule(**among(Schedule))})


def _read_spec(source: str) -> dict[str, Any]:
    path, _, name = source.rpartition(":")
    if source.endswith(".py"):
        raise InputError(f"Name the Spec in that file: --spec {source}:NAME.")
    if not path.endswith(".py"):
        text = files.read_bytes(Path(source))
        try:
            return dict(vars(Spec.from_json(text)))
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
    try:
        defined = runpy.run_path(path)
    except Error:
        raise
    except Exception as error:
        raise InputError(f"Running {path} failed: {type(error).__name__}: {error}") from error
    specs = [key for key, value in defined.items() if isinstance(value, Spec)]
    if name not in specs:
        hint = checks.suggestion(name, specs) or f" It defines: {', '.join(specs) or 'none'}."
        raise InputError(f"{path} defines no attngen.Spec named {name!r}.{hint}")
    return dict(vars(defined[name]))
