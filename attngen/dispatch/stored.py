"""Programs kept on disk: a new process takes longer to parse the templates than to load a cubin."""

import json
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from attngen.base.disk_cache import Slot
from attngen.program import Program
from attngen.spec import Spec

# By name, since importing the package's face from within would run against the layers.
_PACKAGE = sys.modules["attngen"]
# Threads take turns. Side by side, each of hundreds of looks at the disk would wait for the
# interpreter's lock, and they could not build any faster.
_turn = threading.RLock()


def _renew_turn() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):  # The thread that held it does not live on in a child.
    os.register_at_fork(after_in_child=_renew_turn)


def stored_program(build: Callable[..., Program], **arguments: Any) -> Program:
    """What `build` gives.

    Modules and templates load on first use. So once the package has changed on disk, this process
    may hold parts of two releases, and what it builds belongs to neither.
    """
    with _turn:
        return _stored_or_built(build, arguments)


def _stored_or_built(build: Callable[..., Program], arguments: dict[str, Any]) -> Program:
    if (installation := _installation()) is None:
        return build(**arguments)
    causes = {name: x.to_json() if isinstance(x, Spec) else x for name, x in arguments.items()}
    slot = Slot("programs", installation, build.__name__, causes)
    if content := slot.read():
        return Program(**json.loads(content))
    program = build(**arguments)
    if _PACKAGE._file_stamps() == installation:
        slot.write(json.dumps(vars(program)).encode())
    return program


@cache
def _installation() -> object:
    """None for a mix. Asked once, since all that launches a program is loaded by then."""
    stamps = _PACKAGE._file_stamps()
    return stamps if stamps == _PACKAGE._STAMPS_AT_IMPORT else None
