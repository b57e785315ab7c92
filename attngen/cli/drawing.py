"""A tile map as text or as an image. Queries run down, and keys across."""

import io
import shutil
import sys
from pathlib import Path

import click
import numpy as np

from attngen.base.arrays import Array
from attngen.base.errors import InputError
from attngen.oracle.tile_map import KINDS, TileMap

IMAGE_CELLS = (768, 768)
_TERMINAL_COLOURS = ("bright_black", "yellow", "blue")
# For each kind of tile, the colour of its hidden pairs and of its visible ones.
_HIDDEN = np.array([(255, 255, 255), (253, 230, 190), (190, 215, 240)])
_SHOWN = np.array([(0, 0, 0), (225, 130, 20), (35, 100, 175)])
_MARGIN, _LINE = 16, 22


def terminal_cells() -> tuple[int, int]:
    """Two pictures stand side by side, and a character is twice as tall as it is wide."""
    return (32, 64) if shutil.get_terminal_size().columns >= 132 else (16, 32)


def captions(found: TileMap) -> list[str]:
    (q_len, kv_len), total = found.lengths, found.kinds.size
    counts = [f"{(found.kinds == index).sum():,} {kind}" for index, kind in enumerate(KINDS)]
    share = found.visible_pairs / (q_len * kv_len)
    return [
        f"{q_len:,} queries down, {kv_len:,} keys across: {share:.1%} of the pairs are visible",
        f"{total:,} tiles of {found.tile[0]} x {found.tile[1]}: {', '.join(counts)}",
    ]


def as_text(found: TileMap) -> str:
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    shades, marks = ("·░▒▓█", "·▒█") if unicode else (".:+*#", ".+#")
    tiles = [click.style(m, fg=colour) for m, colour in zip(marks, _TERMINAL_COLOURS, strict=True)]
    # The first and last shade are kept for cells that are wholly hidden or wholly visible.
    levels = np.ceil(3 * found.shares).astype(int) + (found.shares == 1)
    width = max(levels.shape[1], len("Pairs")) + 4
    lines = [f"{'Pairs':{width}}Tiles"]
    for pairs, kinds in zip(levels, found.cell_kinds(), strict=True):
        lines.append(
            "".join(shades[i] for i in pairs).ljust(width) + "".join(tiles[i] for i in kinds)
        )
    legend = "  ".join(f"{mark} {kind}" for mark, kind in zip(tiles, KINDS, strict=True))
    return "\n".join([*lines, " " * width + legend, "", *captions(found)])


def as_image(found: TileMap, path: Path) -> bytes:
    """In the format that the suffix of `path` names."""
    from PIL import Image, ImageDraw  # noqa: PLC0415

    if (file_format := Image.registered_extensions().get(path.suffix.lower())) not in Image.SAVE:
        raise InputError(f"The suffix of {path} names no image format. Use .png.")
    picture = Image.fromarray(_pixels(found))
    top = _MARGIN + 3 * _LINE + 8
    size = (max(picture.width, IMAGE_CELLS[1]) + 2 * _MARGIN, picture.height + top + _MARGIN)
    image = Image.new("RGB", size, "white")
    image.paste(picture, (_MARGIN, top))
    draw = ImageDraw.Draw(image)
    draw.rectangle(
        (_MARGIN - 1, top - 1, _MARGIN + picture.width, top + picture.height), None, "gray"
    )
    for index, caption in enumerate(captions(found)):
        draw.text((_MARGIN, _MARGIN + index * _LINE), caption, "black", font_size=15)
    keys = {
        "skipped": _HIDDEN[0],
        "partial, hidden": _HIDDEN[1],
        "partial, visible": _SHOWN[1],
        "full": _SHOWN[2],
    }
    for index, (label, colour) in enumerate(keys.items()):
        x, y = _MARGIN + 150 * index, _MARGIN + 2 * _LINE
        draw.rectangle((x, y + 2, x + 14, y + 16), tuple(colour.tolist()), "gray")
        draw.text((x + 22, y), label, "black", font_size=15)
    content = io.BytesIO()
    try:
        image.save(content, file_format)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write {path} as {file_format}: {error}. Use .png.") from error
    return content.getvalue()


def _pixels(found: TileMap) -> Array:
    kinds, shares = found.cell_kinds(), found.shares[..., None]
    colours = _HIDDEN[kinds] * (1 - shares) + _SHOWN[kinds] * shares
    for axis, cells in enumerate(kinds.shape):
        zoom = IMAGE_CELLS[0] // max(kinds.shape) or 1
        colours = colours.repeat(max(zoom, 16 // cells), axis)
    for axis, (length, size) in enumerate(zip(found.lengths, found.tile, strict=True)):
        # Lines between tiles, where there is room for them.
        if size * colours.shape[axis] >= 6 * length:
            edges = np.arange(size, length, size) * colours.shape[axis] // length
            lines = np.moveaxis(colours, axis, 0)
            lines[edges] = 0.6 * lines[edges] + 80
    return np.asarray(colours, np.uint8)
