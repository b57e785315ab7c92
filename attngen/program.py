"""An emitted kernel: its source, and the manifest that says how to launch it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attngen import checks, files, formula
from attngen.errors import InputError

MANIFEST_SCHEMA = 1
_SUFFIXES = {"wgsl": ".wgsl", "cuda": ".cu"}

# One JSON object of a manifest. docs/manifest.md describes each kind.
Record = dict[str, Any]

# What every launch reads. A list stands for any number of its item, and "*" for any key.
_FORMULA = object()
_FORMULAS = {"*": _FORMULA}
_ARRAYS = [{"name": str, "role": str, "dtype": str, "shape": [_FORMULA]}]
_PASSES = [{"entry": str, "block": [int], "grid": [_FORMULA], "bindings": [{"kind": str}]}]
_OUTLINE = {
    "requires": {"features": [str], "shared_bytes": int, "subgroup_size": int},
    "sizes": [str],
    "scalars": {"*": float},
    "derived": _FORMULAS,
    "preconditions": [{"holds": _FORMULA, "message": str}],
    "arrays": _ARRAYS,
    "params": {"bytes": int, "fields": [{"name": str, "type": str, "offset": int}]},
    "passes": _PASSES,
}
_SLICES_OUTLINE = {
    **dict.fromkeys(("work", "count"), _FORMULA),
    **dict.fromkeys(("derived", "each"), _FORMULAS),
    "windows": {"*": {"first": _FORMULA, "count": _FORMULA}},
    "redirects": [{"when": _FORMULA, "array": str, "to": str}],
    "arrays": _ARRAYS,
    "passes": _PASSES,
}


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
        if not isinstance(path, str | os.PathLike) or Path(path).suffix == ".json":
            raise InputError(f"path must be that of the source; found {checks.shown(path)}.")
        content, beside = files.read_bytes(Path(path)), _manifest_path(Path(path))
        manifest = files.read_json(beside)
        with files.reporting("read", beside):
            _check_manifest(manifest)
        with files.reporting("read", Path(path)):
            # Editors and git add byte-order marks and CRLF. WGSL compilers refuse the former.
            source = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
            for launch in manifest["passes"]:
                if not re.search(rf"\b{re.escape(launch['entry'])}\(", source):
                    raise InputError(f"it lacks {launch['entry']}, which its manifest launches")
        return Program(source, manifest)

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


def _check_manifest(value: object) -> None:
    manifest = checks.record("manifest", value, needs=["schema"])
    checks.format_version("manifest", manifest["schema"], MANIFEST_SCHEMA)
    checks.one_of("target", manifest.get("target"), _SUFFIXES)
    slices = {"slices": _SLICES_OUTLINE} if "slices" in manifest else {}
    _check_part("manifest", manifest, _OUTLINE | slices)


def _check_part(place: str, value: Any, outline: Any) -> None:
    if isinstance(outline, dict):
        record = checks.record(place, value, needs=[key for key in outline if key != "*"])
        for key in value if "*" in outline else outline:
            _check_part(f"{place}.{key}", record.get(key), outline.get(key) or outline["*"])
    elif isinstance(outline, list):
        for index, item in enumerate(checks.listed(place, value)):
            _check_part(f"{place}[{index}]", item, outline[0])
    elif outline is str:
        checks.text(place, value)
    elif outline is int:
        checks.integer(place, value, 0)
    elif outline is float:
        checks.finite(place, value)
    elif not _is_formula(value):
        raise InputError(f"{place} must be a formula; found {checks.shown(value)}.")


def _is_formula(value: object) -> bool:
    if not isinstance(value, list):
        return type(value) in (int, str)
    try:
        formula.evaluate([value[0], *[1] * len(value[1:])], {})
    except (LookupError, TypeError):
        return False
    return all(map(_is_formula, value[1:]))
