"""Tuning results on disk. docs/tuning.md describes the format.

Each result is a file of its own, written through a rename. So writers never meet, and a kill or a
damaged file costs one result at most.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from attngen import checks, files
from attngen.arch import Arch, read_arch
from attngen.errors import Error, InputError
from attngen.schedule import Schedule, chosen_fields
from attngen.spec import Spec, spec_from_record, spec_record

TUNING_VERSION = 1
# Raise this when kernels change enough to make earlier winners stale. Those are kept, but not used.
GENERATOR = 1
_KEY_FIELDS = ("generator", "device", "driver", "arch", "spec")
_BUCKET_KEYS = ("all_heads", "q_len", "kv_len")

Bucket = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    key: dict[str, Any]
    """What was tuned, and on what."""
    bucket: Bucket
    schedule: Schedule
    seconds: float
    default_seconds: float

    def record(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "bucket": dict(zip(_BUCKET_KEYS, self.bucket, strict=True)),
            "schedule": chosen_fields(self.schedule),
            "seconds": self.seconds,
            "default_seconds": self.default_seconds,
        }


# Results that could not be written still serve this process.
_unsaved: dict[Path, Entry] = {}


def bucket_of(batch: int, heads: int, q_len: int, kv_len: int) -> Bucket:
    """Each size rounded up to a power of two."""
    return tuple(1 << max(size - 1, 0).bit_length() for size in (batch * heads, q_len, kv_len))


def key_of(name: str, driver: str, arch: Arch, spec: Spec) -> dict[str, Any]:
    """The scale and the log-sum-exp hardly change a kernel, so they share its results."""
    takes = [name for name in spec.takes if name != "lse"]
    return {
        "generator": GENERATOR,
        "device": name,
        "driver": driver,
        "arch": {k: v for k, v in arch.to_dict().items() if k != "name"},
        "spec": spec_record(spec) | {"scale": None, "takes": takes},
    }


def winners(key: dict[str, Any]) -> dict[Bucket, Schedule]:
    return _winners_in(_folder(key))


def entries() -> list[Entry]:
    return list(_read(_root(), "*/*.json").values())


def problems() -> Iterator[InputError]:
    """What is wrong with each stored file that `entries` leaves out."""
    with contextlib.suppress(OSError):
        for path in sorted(_root().glob("*/*.json")):
            try:
                read_document(path)
            except InputError as error:
                yield error


def save(entry: Entry) -> OSError | None:
    """Returns what went wrong, if the entry could not be written."""
    path = _folder(entry.key) / f"{'_'.join(map(str, entry.bucket))}.json"
    try:
        files.write_whole(path, as_document([entry]))
        _unsaved.pop(path, None)
    except OSError as error:
        _unsaved[path] = entry
        return error
    finally:
        _winners_in.cache_clear()
    return None


def clear() -> int:
    """Returns how many results there were."""
    count = len(entries())
    _unsaved.clear()
    _winners_in.cache_clear()
    for path in _root().glob("*/*.json"):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot remove {path}: {error.strerror}.") from error
    return count


def as_document(listed: list[Entry]) -> bytes:
    document = {"version": TUNING_VERSION, "results": [entry.record() for entry in listed]}
    return f"{files.format_json(document)}\n".encode()


def read_document(path: Path) -> list[Entry]:
    document = files.parse_json(files.read_bytes(path), str(path))
    try:
        if checks.integer("version", document["version"], 1) > TUNING_VERSION:
            raise InputError("it is from a newer attngen")
        return [_entry(record) for record in document["results"]]
    except KeyError as error:
        raise InputError(f"{path} is not a file of tuning results: it lacks {error}.") from error
    except (Error, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a file of tuning results: {error}") from error


def _entry(record: dict[str, Any]) -> Entry:
    key = record["key"]
    checks.known_keys("key", key, _KEY_FIELDS)
    checks.integer("generator", key["generator"], 1)
    spec_from_record(key["spec"])
    read_arch(key["arch"])
    if not all(
        isinstance(x, str) for x in (key["device"], key["driver"], *key["arch"]["features"])
    ):
        raise InputError("device, driver and features must be text.")
    try:
        json.dumps(key, allow_nan=False)
    except ValueError as error:
        raise InputError("a key holds a number that is not finite.") from error
    bucket = tuple(checks.integer(name, record["bucket"][name], 1, 2**62) for name in _BUCKET_KEYS)
    if any(size.bit_count() != 1 for size in bucket):
        raise InputError(f"a bucket's sizes must be powers of two; found {bucket}.")
    schedule = Schedule(**record["schedule"])
    # Any name will do: a result must still open when its family is no more.
    if not (schedule.family or "").isidentifier():
        raise InputError(f"family must be a name; found {schedule.family!a}.")
    times = (checks.positive(name, record[name]) for name in ("seconds", "default_seconds"))
    return Entry(key, bucket, schedule, *times)


def _root() -> Path:
    return files.cache_dir() / "tuning"


def _folder(key: dict[str, Any]) -> Path:
    return _root() / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


@lru_cache(maxsize=256)
def _winners_in(folder: Path) -> dict[Bucket, Schedule]:
    found = _read(folder, "*.json").values()
    return {entry.bucket: entry.schedule for entry in found if _folder(entry.key) == folder}


def _read(folder: Path, pattern: str) -> dict[Path, Entry]:
    found = dict(_readable(folder, pattern))
    # A copy, since another thread may be saving.
    return found | {p: entry for p, entry in _unsaved.copy().items() if folder in p.parents}


def _readable(folder: Path, pattern: str) -> Iterator[tuple[Path, Entry]]:
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob(pattern)):
            with contextlib.suppress(InputError):
                yield from ((path, entry) for entry in read_document(path)[:1])
