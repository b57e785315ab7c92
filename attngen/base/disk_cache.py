"""Results of compiling, on disk. A damaged file, a foreign one or a read-only folder is a miss."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from attngen.base import files

MOST_FOLDER_BYTES = 256 * 2**20
_SEAL_BYTES = 32
# A result, or the draft of a writer that was killed. Any other file may be the user's.
_OURS = re.compile(r"[0-9a-f]{64}\.bin|\.[0-9a-f]{32}\.tmp")


class Slot:
    """The place of one result. `causes` is all that it depends on."""

    def __init__(self, folder: str, *causes: object) -> None:
        self._key = hashlib.sha256(repr(causes).encode()).digest()
        self._path = files.cache_dir() / folder / f"{self._key.hex()}.bin"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            stored = self._path.read_bytes()
            if stored[:_SEAL_BYTES] == self._seal(content := stored[_SEAL_BYTES:]):
                with contextlib.suppress(OSError):
                    os.utime(self._path)  # Marks it as used.
                return content
        return None

    def write(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            files.write_whole(self._path, self._seal(content) + content)
            _trim(self._path.parent)

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()


def _trim(folder: Path) -> None:
    """Removes the results that were used longest ago, until the rest fit."""
    found = []
    for entry in list(os.scandir(folder)):
        # Another process may be trimming too.
        with contextlib.suppress(OSError):
            if _OURS.fullmatch(entry.name):
                found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    room = MOST_FOLDER_BYTES
    for _, size, path in sorted(found, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
