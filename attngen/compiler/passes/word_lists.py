"""When a summary keeps lists of its words, whose size does not grow with the other side's length.

The host cannot know how many stretches of tiles a mask shows, so it leaves the room that masks of
the kind need. Past the end of a full list, attention searches by bounds. See
templates/cuda/lib/word_lists.
"""

from attngen.compiler.families.base import ceil_div
from attngen.compiler.key_marks import marks_of
from attngen.compiler.lowering import lower
from attngen.compiler.passes.minima import measured_bounds, measures_keys
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed

TILES_PER_WORD = 16
_LEAST_ROOM = 64
# A workgroup writes a whole list, so fewer would leave the device idle. Their words are few, too.
FEWEST_LISTS = 256
# Only the device knows the lengths of packed sequences. They count as this many times their mean.
PACKED_SKEW = 4
# A listed block makes an entry, and so does the gap after it. A tile may straddle two lists.
_BLOCK_ENTRIES = 4


def room_needed(spec: Spec, tile: int, words: Formula, *, owns_keys: bool = False) -> list[Formula]:
    """Each thing that is known to bound a list's entries. A tile has `words` in all."""
    bounds, (rows, keys) = measured_bounds(spec), lower(spec).cell
    needs: list[Formula] = []
    if is_packed(spec):
        needs.append(["*", PACKED_SKEW, ["ceil_div", words, ["max", "batch", 1]]])
    elif measures_keys(spec) and bounds.row_minima and bounds.sees_all:
        needs.append(_LEAST_ROOM)
    # Any number of lists may name a key, so there bounds must be able to search on, tile by tile.
    if rows and (not owns_keys or (keys and rows % tile == keys % tile == 0)):
        lists = 2 * ceil_div(keys, rows) if owns_keys else ceil_div(tile, rows)
        widths = [f"{name}_size3" for marks in marks_of(spec) for name, _ in marks.lists]
        needs += [["*", _BLOCK_ENTRIES * lists, ["+", 1, *widths]]] * bool(widths)
    return needs


def list_sizes(
    stem: str, needs: list[Formula], lists: Formula, words: Formula, spare: int = 0
) -> dict[str, Formula]:
    """The room is 0 in a call that keeps plain words. A list has `spare` words at its end."""
    room: Formula = ["max", _LEAST_ROOM, *(x for x in needs if x != _LEAST_ROOM)]
    room = room if len(room) > 2 else _LEAST_ROOM  # type: ignore[arg-type]
    stride: Formula = ["+", ["*", 2, room], 1 + spare]
    is_shorter: Formula = ["min", ["<=", FEWEST_LISTS, lists], ["<=", stride, words]]
    return {
        f"{stem}_room": ["if", is_shorter, room, 0],
        f"{stem}_words": ["if", f"{stem}_room", stride, words],
    }
