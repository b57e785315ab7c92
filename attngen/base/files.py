"""Reading JSON, writing files whole, and finding the cache folder."""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from attngen.base import checks
from attngen.base.errors import InputError

MAX_FILE_BYTES, MAX_NESTING = 32 * 2**20, 100
_JSON_WIDTH = 100


def cache_dir() -> Path:
    chosen = os.environ.get("ATTNGEN_CACHE_DIR")
    return Path(os.path.expanduser(chosen) if chosen else platformdirs.user_cache_dir("attngen"))


def write_whole(path: Path, content: bytes) -> None:
    """Write through a rename, so that neither a reader nor a failure ever meets half a file."""
    with _draft(path, content) as draft:
        draft.replace(path)


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """`write_whole` for paths that the user chose. No file is replaced until all are written."""
    with contextlib.ExitStack() as stack:
        drafts = {}
        for path, content in contents.items():
            with reporting("write", path):
                if path.is_dir():
                    raise InputError("it is a folder")
                if path.exists() and not path.is_file():
                    # A rename would put a file in the place of /dev/null or of a pipe.
                    path.write_bytes(content)
                    continue
                real = Path(os.path.realpath(path))
                if real.exists() and not os.access(real, os.W_OK):
                    raise InputError(os.strerror(errno.EACCES))
                drafts[real] = stack.enter_context(_draft(real, content))
                if real.exists():
                    shutil.copymode(real, drafts[real])
        for path, draft in drafts.items():
            with reporting("write", path):
                draft.replace(path)


@contextlib.contextmanager
def _draft(path: Path, content: bytes) -> Iterator[Path]:
    # If a file is in the folder's place, the write says so more clearly.
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(content)
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong with it."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error)
        name = str(path) if str(path).isprintable() else repr(str(path))
        stop = "" if cause.endswith((".", "?")) else "."
        raise InputError(f"Cannot {action} {name}: {cause}{stop}") from error


def read_bytes(path: Path) -> bytes:
    with reporting("read", path), path.open("rb") as file:
        # A pipe has no size to ask for.
        content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path), str(path), integers=True)


def parse_json(text: str | bytes, what: str, *, integers: bool = False) -> Any:
    """With `integers`, whole numbers such as 4096.0 and 1e6 become ints: JSON has one kind."""
    if not isinstance(text, str | bytes | bytearray):
        raise InputError(f"{what} must be JSON text; found {checks.shown(text)}.")
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{what} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
    too_deep = InputError(f"{what} is nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        value = json.loads(
            text.removeprefix("\ufeff") if isinstance(text, str) else text,
            object_pairs_hook=_unambiguous,
            parse_float=_integer_if_whole if integers else None,
        )
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {_explained(error)}.") from error
    if _is_too_deep(value):
        raise too_deep
    return value


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs:
        if value is not found[key] and value != found[key]:
            raise InputError(
                f"the key {checks.shown(key)} is both {checks.shown(value)} and "
                f"{checks.shown(found[key])}. Remove one"
            )
    return found


def _integer_if_whole(text: str) -> int | float:
    number = float(text)
    is_exact = abs(number) < 2**53 and repr(number) != "-0.0"
    return int(number) if is_exact and number.is_integer() else number


def _explained(error: ValueError) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.start} is not {error.encoding}. If it is text, save it as UTF-8"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if not error.doc.strip():
        return "it is empty"
    rest = error.doc[error.pos : error.pos + 24]
    place = f"at {rest.splitlines()[0]!r}" if rest else "where the text ends"
    return f"{error.msg.removesuffix(' at')} in line {error.lineno}, column {error.colno}, {place}"


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)


def format_json(value: Any, indent: int = 0) -> str:
    """JSON with each value on one line where it fits, which keeps formulas legible."""
    flat = json.dumps(value, allow_nan=False)
    if indent + len(flat) <= _JSON_WIDTH or not isinstance(value, dict | list | tuple):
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
