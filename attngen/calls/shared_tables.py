"""Remembers the tables that packed sequences have shared.

One call cannot show whether a table as long as its tokens has an entry for each of them, or is
shared and that long by chance. An earlier call with another number of tokens can.
"""

import contextlib
import weakref
from typing import Any

_shared: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()


def note_shared(table: object, size: int) -> None:
    with contextlib.suppress(TypeError):  # A list takes no weak reference.
        _shared[id(table), size] = table


def is_shared(table: object, size: int) -> bool:
    return table is not None and _shared.get((id(table), size)) is table
