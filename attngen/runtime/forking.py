"""Refuse to work in a child that was forked after a device was opened.

A driver's threads and locks do not survive a fork, so the child would wait for them for ever.
"""

import ctypes
import os
from collections.abc import Callable
from functools import partial

from attngen.base.errors import DeviceError

_inherited: set[str] = set()


def note_opening(target: str, abandon: Callable[[], None] | None = None) -> None:
    """From now on, a forked child refuses `target`, and calls `abandon` as it starts."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(_inherited.add, target))
        if abandon:
            os.register_at_fork(after_in_child=abandon)


def skip_inherited_exit_handlers() -> None:
    """Mesa's join the parent's threads, which crashes a child. Python's own still run."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # The last to be registered runs first, and on_exit hands over the status.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def is_forked(target: str) -> bool:
    return target in _inherited


def refuse_if_forked(target: str) -> None:
    if target in _inherited:
        raise DeviceError(
            f"This process was forked after its parent opened a {target} device, and a driver "
            "does not survive a fork. Start workers with spawn, as in "
            'multiprocessing.get_context("spawn").Pool(), and give them host arrays.'
        )
