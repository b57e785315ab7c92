"""The command that draws a mask."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
import numpy as np

from attngen.api import attention as api
from attngen.api.attending import describe
from attngen.base import checks, files
from attngen.base.arrays import Array
from attngen.base.errors import InputError
from attngen.calls.call import Call
from attngen.cli import drawing
from attngen.cli.array_files import read_arrays, refuse_unused
from attngen.cli.flags import ignore_flag, json_flag, kernel_flags, q_offset_flag
from attngen.cli.request import read_flags
from attngen.oracle.tile_map import KINDS, tile_map
from attngen.spec import Spec, traced_functions

# Every pair is evaluated, which at this length takes about a minute.
_LENGTH = click.IntRange(1, 2**17)
_INDEX = click.IntRange(0, 1023)
_MOST_TILES = 2**26


@click.command()
@kernel_flags
@click.option("--q-len", type=_LENGTH, default=1024, show_default=True)
@click.option("--kv-len", type=_LENGTH, help="[default: the query length]")
@q_offset_flag
@click.option("--sequence", type=_INDEX, default=0, help="The b to draw.  [default: 0]")
@click.option("--head", type=_INDEX, default=0, help="The h to draw.  [default: 0]")
@click.option("--inputs", type=Path, metavar="FILE", help="The mask's tables, and `mask`.")
@ignore_flag
@click.option("-o", "--output", type=Path, metavar="FILE.png", help="Write an image.")
@json_flag
def mask(
    q_len: int,
    kv_len: int | None,
    q_offset: int | str | None,
    sequence: int,
    head: int,
    inputs: Path | None,
    ignore: list[str] | None,
    output: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Draw a mask, and the tiles that its kernel skips, masks or takes in full. Needs no device."""
    request = read_flags(flags)
    if request.spec.block_size:
        raise InputError("attngen mask does not draw key_blocks. Leave block_size out.")
    schedule = api.emit(request.spec, **request.placement).manifest["schedule"]
    tile, lengths = (schedule["tile_q"], schedule["tile_kv"]), (q_len, kv_len or q_len)
    if lengths[0] * lengths[1] > _MOST_TILES * tile[0] * tile[1]:
        raise InputError(f"That is over {_MOST_TILES} tiles. Draw shorter lengths or larger tiles.")
    arrays = _read_inputs(inputs, request.spec, ignore or ()) if inputs else {}
    spec, call = _mask_call(request.spec, arrays, (sequence + 1, head + 1), lengths, q_offset)
    picture = drawing.IMAGE_CELLS if output else drawing.terminal_cells()
    found = tile_map(spec, call, tile, picture)
    if output:
        files.write_outputs({output: drawing.as_image(found, output)})
        click.echo(f"Wrote {output}", err=True)
    if as_json:
        counts = {kind: int((found.kinds == index).sum()) for index, kind in enumerate(KINDS)}
        sizes = {"tile_q": tile[0], "tile_kv": tile[1], "visible_pairs": found.visible_pairs}
        click.echo(files.format_json(sizes | counts))
    else:
        click.echo("\n".join(drawing.captions(found)) if output else drawing.as_text(found))


def _read_inputs(path: Path, spec: Spec, ignored: Collection[str]) -> dict[str, Array]:
    arrays, known = read_arrays(path, ignored), ("mask", *spec.inputs)
    for name in sorted(arrays.keys() - known):
        hint = checks.key_hint(name, known) if "mask" in name else checks.nearest(name, spec.inputs)
        refuse_unused(path, name, hint or " Only tables and `mask` are read: flags give lengths.")
    return arrays


def _mask_call(
    spec: Spec,
    arrays: dict[str, Array],
    leading: tuple[int, int],
    lengths: tuple[int, int],
    q_offset: int | str | None,
) -> tuple[Spec, Call]:
    """A call that has the mask of `spec`, and whose last sequence and head are those to draw."""
    function = traced_functions(spec).get("mask_mod")
    tables = function.tables if function else []
    needed = [*tables, "mask"] if "mask" in spec.takes else tables
    if missing := [name for name in needed if name not in arrays]:
        raise InputError(f"The mask reads {', '.join(missing)}. Give that in --inputs FILE.npz.")
    dense = None if "mask" in spec.inputs else arrays.get("mask")
    if dense is not None and 2 < dense.ndim <= 4:
        dense = dense[tuple(slice(count) for count in leading[4 - dense.ndim :])]
    q, k = (np.broadcast_to(np.float32(0), (*leading, length, 1)) for length in lengths)
    options = dict(causal=spec.causal, window=spec.window, mask_mod=function, q_offset=q_offset)
    return describe(q, k, k, options | {"mask": dense, "inputs": {n: arrays[n] for n in tables}})
