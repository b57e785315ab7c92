"""An emitted kernel: its source, and the manifest that says how to launch it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attngen import checks, files
from attngen.errors import InputError

MANIFEST_SCHEMA = 1
_SUFFIXES = {"wgsl": ".wgsl", "cuda": ".cu"}

# One JSON object of a manifest. docs/manifest.md describes each kind.
Record = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Program:
    """What `emit` returns.

    Attributes:
        source: WGSL or CUDA text that needs no other file.
        manifest: Arrays, parameters, preconditions and passes, as plain JSON data.
    """

    source: str
    manifest: Record

    def save(self, directory: str | os.PathLike[str], *, name: str = "attention") -> Path:
        """Write `name.wgsl` or `name.cu`, and the manifest under that name plus `.json`.

        Returns the path of the source.
        """
        contents = files_of(self, Path(directory), name)
        files.write_outputs(contents)
        return next(iter(contents))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Program":
        """Read back what `save` wrote, given the path of the source."""
        beside = _manifest_path(Path(path))
        manifest = files.parse_json(files.read_bytes(beside), str(beside))
        schema = manifest.get("schema") if isinstance(manifest, dict) else None
        checks.integer(f"The schema of {beside}", schema, 1, MANIFEST_SCHEMA)
        return Program(files.read_bytes(Path(path)).decode(errors="replace"), manifest)

    def __repr__(self) -> str:
        return (
            f"<attngen.Program: {self.manifest['target']}, {len(self.source.splitlines())} lines>"
        )


def files_of(program: Program, directory: Path, name: str) -> dict[Path, bytes]:
    """The source, then the manifest."""
    path = directory / (checked_name(name) + _SUFFIXES[program.manifest["target"]])
    manifest = f"{files.format_json(program.manifest)}\n"
    return {path: program.source.encode(), _manifest_path(path): manifest.encode()}


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or Path(name).name != name or "\0" in name:
        raise InputError(f"name must be a file name without a folder; found {name!r}.")
    return name


def _manifest_path(source: Path) -> Path:
    return source.with_name(source.name + ".json")
