"""The flags that commands share. Each has the name and the meaning of a Spec or Schedule field."""

import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from attngen.base import checks, files
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.base.errors import InputError
from attngen.program.arch import TARGETS
from attngen.program.schedule import K_ROTATIONS
from attngen.spec import LAYOUTS
from attngen.spec.caches import CACHE_TYPES
from attngen.spec.operands import TAKES
from attngen.spec.rope import ROTATED, STYLES, scaling_from_record

Command = Callable[..., Any]


class Choice(click.Choice[str]):
    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        message = super().get_invalid_choice_message(value, ctx)
        return message + checks.suggestion(value, self.choices)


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


def _block_size(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"write ROWS,KEYS with integers, not {text!r}") from None


def _names(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> object:
    return [name.strip() for text in texts for name in text.split(",")] or None


def _scaling(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    # Commas inside brackets belong to a list.
    kind, *settings = (part.strip() for part in re.split(r",(?![^[]*\])", text))
    record = {"type": kind.lower()}
    for setting in settings:
        key, _, value = map(str.strip, setting.partition("="))
        if key in record:
            raise click.BadParameter(f"{key} is given twice")
        try:
            record[key] = files.parse_json(value.lower(), key, integers=True)
        except InputError:
            record[key] = value
    return scaling_from_record(record)


def _q_offset(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    return int(text) if text and re.fullmatch(r"[-+]?\d{1,30}", text) else text


def _together(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for all of them. The help lists them in this order."""
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


kernel_flags = _together(
    click.option("--spec", metavar="FILE.json|FILE.py:NAME", help="Start from a spec or manifest."),
    click.option("--config", type=Path, metavar="config.json", help="Start from a model's config."),
    click.option("--layer", type=int, help="The layer of that model, from 0."),
    click.option("--absorbed", is_flag=True, default=None, help="Attend to its latent cache."),
    click.option("--head-dim", type=int, help="From 1 to 576.  [default: 64]"),
    click.option("--v-head-dim", type=int, help="[default: the head size]"),
    click.option("--dtype", type=Choice(KERNEL_DTYPES), help="[default: float32]"),
    click.option(
        "--kv-dtype", type=Choice(list(CACHE_TYPES)), help="Of k and v.  [default: the dtype]"
    ),
    click.option("--bias-dtype", type=Choice(KERNEL_DTYPES), help="[default: float32]"),
    click.option("--v-in-k/--no-v-in-k", default=None, help="The values are k's first columns."),
    click.option("--layout", type=Choice(LAYOUTS), help="[default: bhsd]"),
    click.option("--q-heads-per-kv", type=int, help="Query heads that share a KV head."),
    click.option("--scale", type=float, help="[default: head_dim ** -0.5]"),
    click.option("--causal/--no-causal", default=None, help="Hide keys after the query."),
    click.option(
        "--window", metavar="LEFT,RIGHT", callback=_window, help="Inclusive distances, or `none`."
    ),
    click.option("--softcap", type=float, help="Cap scores with tanh."),
    click.option("--sinks/--no-sinks", default=None, help="Take one more logit for each head."),
    click.option("--dropout", type=float, help="The chance that a weight is dropped."),
    click.option(
        "--block-size", metavar="ROWS,KEYS", callback=_block_size, help="That of key_blocks."
    ),
    click.option("--rope", type=Choice(STYLES), help="Rotate q and k, with this pairing."),
    click.option("--rope-base", type=float, help="[default: 10000]"),
    click.option("--rope-dim", type=int, help="Columns that turn.  [default: all]"),
    click.option("--rope-dim-offset", type=int, help="The first column that turns."),
    click.option(
        "--rope-scaling", metavar="TYPE,KEY=VALUE,...", callback=_scaling,
        help="Such as yarn,factor=4,original_length=32768.",
    ),
    click.option("--rope-rotate", type=Choice(ROTATED), help="[default: qk]"),
    click.option(
        "--takes", metavar="NAMES", multiple=True, callback=_names, help=f"Of {', '.join(TAKES)}."
    ),
    click.option("--target", type=Choice(TARGETS)),
    click.option(
        "--arch", metavar="NAME|FILE",
        help="Use no more than portable, mobile, desktop, sm_80, sm_90, "
        "another such preset or a file from `devices --json` offers.",
    ),
    click.option("--decode/--no-decode", default=None, help="The kernel for a few queries."),
    click.option("--family", help="The kernel family."),
    click.option("--tile-q", type=int, help="Query rows in a tile."),
    click.option("--tile-kv", type=int, help="Keys in a tile."),
    click.option("--threads", type=int, help="Threads in a block or workgroup."),
    click.option("--lanes", type=int, help="Threads that share a row."),
    click.option("--stages", type=int, help="Key tiles in flight."),
    click.option("--k-rotation", type=Choice(K_ROTATIONS), help="Where RoPE rotates keys."),
    click.option(
        "--batch-invariant", is_flag=True, default=None,
        help="Keep a sequence's bits the same in any batch.",
    ),
)  # fmt: skip

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
q_offset_flag = click.option(
    "--q-offset", metavar="N|end", callback=_q_offset, help="First query's place.  [default: end]"
)
inputs_flag = click.option(
    "--inputs",
    type=Path,
    metavar="FILE",
    help="The spec's tables, as .npz or .safetensors.  [default: random]",
)
ignore_flag = click.option(
    "--ignore", metavar="NAMES", multiple=True, callback=_names, help="Arrays to leave unread."
)
form_flags = _together(
    click.option(
        "--wrt", metavar="NAMES", multiple=True, callback=_names,
        help="For the backward kernel: bias, sinks and float tables to differentiate too.",
    ),
    click.option(
        "--deterministic", is_flag=True, default=None,
        help="The backward kernel whose bits always repeat.",
    ),
)  # fmt: skip
backward_flags = _together(
    click.option(
        "--kernel", type=click.Choice(["attention", "backward"]),
        help="backward is the one that gives gradients.  [default: attention]",
    ),
    form_flags,
)  # fmt: skip
_COUNT = click.IntRange(min=1)
shape_flags = _together(
    click.option("--batch", type=_COUNT, default=1, show_default=True),
    click.option("--heads", type=_COUNT, help="Query heads.  [default: 8 for each of a group]"),
    click.option("--q-len", type=_COUNT, default=1024, show_default=True),
    click.option("--kv-len", type=_COUNT, help="[default: the query length]"),
)
