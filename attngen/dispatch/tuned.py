"""Tuning results on disk. docs/tuning.md describes the format.

Each result is a file of its own, written through a rename. So writers never meet, and a kill or a
damaged file costs one result at most.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from attngen.base import checks, files
from attngen.base.errors import Error, InputError
from attngen.expr.node import values_only, without_claims
from attngen.expr.trace import Traced
from attngen.program.arch import Arch, read_arch
from attngen.program.schedule import Schedule, chosen_fields
from attngen.spec import Spec, spec_from_record, spec_record, traced_functions
from attngen.spec.gradients import BackwardForm, backward_form

TUNING_VERSION = 1
# Raise this when kernels change enough to make earlier winners stale. Those are kept, but not used.
GENERATOR = 1
_KEY_FIELDS = ("generator", "device", "driver", "arch", "spec")
_FORM_FIELDS = ("wrt", "deterministic")
_BUCKET_KEYS = ("all_heads", "q_len", "kv_len")
_TIMES = ("seconds", "default_seconds")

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
_MOST_UNSAVED = 1024


def bucket_of(batch: int, heads: int, q_len: int, kv_len: int) -> Bucket:
    """Each size rounded up to a power of two."""
    return tuple(1 << max(size - 1, 0).bit_length() for size in (batch * heads, q_len, kv_len))


def key_of(
    name: str, driver: str, arch: Arch, spec: Spec, backward: BackwardForm | None = None
) -> dict[str, Any]:
    """The scale, the log-sum-exp and the bias's type change a kernel little, and share results."""
    takes = [name for name in spec.takes if name != "lse"]
    functions: dict[str, Any] = {
        role: Traced(role, values_only(without_claims(f.node)))
        for role, f in traced_functions(spec).items()
    }
    offered = arch.to_dict() | {"features": list(arch.features)}
    key = {
        "generator": GENERATOR,
        "device": name,
        "driver": driver,
        "arch": {k: v for k, v in offered.items() if k != "name"},
        "spec": spec_record(replace(spec, bias_dtype=None, **functions))
        | {"scale": None, "takes": takes},
    }
    return key | ({"backward": vars(backward) | {"wrt": list(backward.wrt)}} if backward else {})


def winners(key: dict[str, Any]) -> dict[Bucket, Schedule]:
    return _winners_in(_folder(key))


def entries() -> list[Entry]:
    return list(_read(_root(), "*/*.json").values())


def problems() -> Iterator[InputError]:
    """What is wrong with each stored file that `entries` leaves out."""
    with contextlib.suppress(OSError):
        for path in sorted(_root().glob("*/*.json")):
            try:
                _stored(path)
            except InputError as error:
                yield error


def save(entry: Entry) -> OSError | None:
    """Returns what went wrong, if the entry could not be written."""
    path = _path(entry)
    _unsaved.pop(path, None)
    try:
        files.write_whole(path, as_document([entry]))
    except OSError as error:
        _unsaved[path] = entry
        for oldest in list(_unsaved)[:-_MOST_UNSAVED]:
            _unsaved.pop(oldest, None)
        return error
    finally:
        _winners_in.cache_clear()
    return None


def clear() -> int:
    """Returns how many results there were."""
    count = len(entries())
    _unsaved.clear()
    _winners_in.cache_clear()
    # The second pattern is for what killed writers left.
    for path in (*_root().glob("*/*.json"), *_root().glob("*/.*.tmp")):
        with files.reporting("remove", path):
            if not path.is_dir():
                path.unlink(missing_ok=True)
    return count


def as_document(listed: list[Entry]) -> bytes:
    document = {"version": TUNING_VERSION, "results": [entry.record() for entry in listed]}
    return f"{files.format_json(document)}\n".encode()


def read_document(path: Path) -> list[Entry]:
    document = files.read_json(path)
    try:
        document = checks.record("file", document, needs=("results", "version"))
        checks.format_version("file", document["version"], TUNING_VERSION)
        return [_entry(record) for record in checks.listed("results", document["results"])]
    except Error as error:
        raise InputError(f"{path} is not a file of tuning results: {error}") from error


def _entry(value: object) -> Entry:
    record = checks.record("result", value, needs=("key", "bucket", "schedule", *_TIMES))
    sizes = checks.record("bucket", record["bucket"], _BUCKET_KEYS, _BUCKET_KEYS)
    bucket = tuple(checks.integer(name, sizes[name], 1, 2**62) for name in _BUCKET_KEYS)
    if any(size.bit_count() != 1 for size in bucket):
        raise InputError(f"a bucket's sizes must be powers of two; found {bucket}.")
    known = [field.name for field in fields(Schedule)]
    schedule = Schedule(**checks.record("schedule", record["schedule"], known))
    # Any name will do: a result must still open when its family is no more.
    if not (schedule.family or "").isidentifier():
        raise InputError(f"family must be a name; found {checks.shown(schedule.family)}.")
    times = (checks.positive(name, record[name]) for name in _TIMES)
    return Entry(_key(record["key"]), bucket, schedule, *times)


def _key(value: object) -> dict[str, Any]:
    """Made anew, since a result is found by its key's text, and other writers turn 2.0 into 2."""
    key = checks.record("result", value, (*_KEY_FIELDS, "backward"), _KEY_FIELDS)
    device, driver = (checks.text(name, key[name]) for name in ("device", "driver"))
    arch, spec = read_arch(key["arch"]), spec_from_record(key["spec"])
    backward = _form(key["backward"], spec, arch) if "backward" in key else None
    made = key_of(device, driver, arch, spec, backward)
    return made | {"generator": checks.integer("generator", key["generator"], 1)}


def _form(value: object, spec: Spec, arch: Arch) -> BackwardForm:
    form = checks.record("backward kernel", value, _FORM_FIELDS, _FORM_FIELDS)
    wrt = [checks.text("Each name in wrt", name) for name in checks.listed("wrt", form["wrt"])]
    deterministic = checks.boolean("deterministic", form["deterministic"])
    return backward_form(spec, arch.target, wrt, deterministic)


def _root() -> Path:
    return files.cache_dir() / "tuning"


def _folder(key: dict[str, Any]) -> Path:
    return _root() / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def _path(entry: Entry) -> Path:
    return _folder(entry.key) / f"{'_'.join(map(str, entry.bucket))}.json"


@lru_cache(maxsize=256)
def _winners_in(folder: Path) -> dict[Bucket, Schedule]:
    return {entry.bucket: entry.schedule for entry in _read(folder, "*.json").values()}


def _read(folder: Path, pattern: str) -> dict[Path, Entry]:
    found = dict(_readable(folder, pattern))
    # A copy, since another thread may be saving.
    return found | {p: entry for p, entry in _unsaved.copy().items() if folder in p.parents}


def _readable(folder: Path, pattern: str) -> Iterator[tuple[Path, Entry]]:
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob(pattern)):
            with contextlib.suppress(InputError):
                yield path, _stored(path)


def _stored(path: Path) -> Entry:
    """A stray copy must not stand in for the result that `save` keeps up to date."""
    found = read_document(path)
    if len(found) != 1 or _path(found[0]) != path:
        raise InputError(f"{path} is not in its place. Store it with `attngen tuned import`.")
    return found[0]
