"""Results of compiling, on disk. A damaged file, a foreign one or a read-only folder is a miss."""

import contextlib
import hashlib

from attngen import files

_SEAL_BYTES = 32


class Slot:
    """The place of one result. `causes` is all that it depends on."""

    def __init__(self, folder: str, *causes: object) -> None:
        self._key = hashlib.sha256(repr(causes).encode()).digest()
        self._path = files.cache_dir() / folder / f"{self._key.hex()}.bin"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            stored = self._path.read_bytes()
            if stored[:_SEAL_BYTES] == self._seal(content := stored[_SEAL_BYTES:]):
                return content
        return None

    def write(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            files.write_whole(self._path, self._seal(content) + content)

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()
