"""Reading JSON, writing files whole, and finding the cache folder."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import platformdirs

from attngen.errors import InputError


def cache_dir() -> Path:
    return Path(os.environ.get("ATTNGEN_CACHE_DIR") or platformdirs.user_cache_dir("attngen"))


def write_whole(path: Path, content: bytes) -> None:
    """Write through a rename, so that neither a reader nor a failure ever meets half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_output(path: Path, content: bytes) -> None:
    """`write_whole` for a path that the user chose."""
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        write_whole(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error}.") from error


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}.") from error


def format_json(value: Any, indent: int = 0, width: int = 100) -> str:
    """JSON with each value on one line where it fits, which keeps formulas legible."""
    flat = json.dumps(value, allow_nan=False)
    if indent + len(flat) <= width or not isinstance(value, dict | list | tuple):
        return flat
    margin = " " * (indent + 2)
    if isinstance(value, dict):
        brackets = "{}"
        items = [f"{json.dumps(k)}: {format_json(v, indent + 2)}" for k, v in value.items()]
    else:
        brackets = "[]"
        items = [format_json(item, indent + 2) for item in value]
    body = ",\n".join(margin + item for item in items)
    return f"{brackets[0]}\n{body}\n{' ' * indent}{brackets[1]}"
