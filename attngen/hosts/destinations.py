"""Read `--arch` values, with the tuning that the page adds to a device file."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from attngen import checks, files
from attngen.arch import PRESETS, Arch, read_arch, resolve_arch
from attngen.errors import Error, InputError
from attngen.families import choose
from attngen.hosts.bundles import Destination, Winner
from attngen.schedule import Schedule
from attngen.spec import Spec
from attngen.tuning_store import key_of

PAGE_TUNING_VERSION = 1


def spec_digest(spec: Spec) -> str:
    """Equal for specs that share tuning results."""
    record = key_of("", "", PRESETS["portable"], spec)["spec"]
    stated = {key: value for key, value in record.items() if value is not None}
    return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:32]


def read_destination(choice: str | None, target: str | None, spec: Spec) -> Destination:
    """`home` is set if the page wrote the file, and `winners` if it also tuned this spec."""
    arch = resolve_arch(choice, target)
    if choice is None or choice in PRESETS:
        return Destination(arch.name, arch)
    path = Path(choice)
    tuning = files.parse_json(files.read_bytes(path), choice).get("tuning")
    if tuning is None or arch.target != "wgsl":
        return Destination(path.name, arch)
    try:
        if checks.integer("its version", tuning["version"], 1) > PAGE_TUNING_VERSION:
            raise InputError("it is from a newer attngen.")
        home = {key: str(tuning["adapter"][key]) for key in ("vendor", "architecture")}
        records = tuning["winners"] if tuning["spec"] == spec_digest(spec) else []
        winners = [_winner(record, spec) for record in records]
    except KeyError as error:
        raise InputError(f"The tuning in {choice} lacks {error}.") from error
    except (Error, TypeError, AttributeError) as error:
        raise InputError(f"The tuning in {choice} cannot be used: {error}") from error
    return Destination(path.name, arch, {bool(w.schedule.decode): w for w in winners}, home)


def _winner(record: dict[str, Any], spec: Spec) -> Winner:
    winner = Winner(_named(read_arch(record["arch"])), Schedule(**record["schedule"]))
    checks.one_of("A winner's target", winner.arch.target, ("wgsl",))
    family, _ = choose(spec, winner.arch, winner.schedule)
    return replace(winner, schedule=replace(winner.schedule, decode=family.decodes))


def _named(arch: Arch) -> Arch:
    """The preset that equals `arch`, so that the source says how to make it again."""
    return next((p for p in PRESETS.values() if p == replace(arch, name=p.name)), arch)
