"""Read `--arch` values, with the tuning that the page adds to a device file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from attngen.base import checks, files
from attngen.base.errors import Error, InputError
from attngen.compiler.families import choose
from attngen.dispatch.tuned import key_of
from attngen.hosts.bundles import Destination, Winner
from attngen.program.arch import PRESETS, Arch, read_arch, resolve_arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec

PAGE_TUNING_VERSION = 1
_HOME_KEYS = ("vendor", "architecture")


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
    # A pipe has been read already, and serves as a description alone.
    tuning = files.read_json(path).get("tuning") if path.is_file() else None
    if tuning is None or arch.target != "wgsl":
        return Destination(path.name, arch)
    try:
        tuning = checks.record("tuning", tuning, needs=("version", "spec", "adapter", "winners"))
        checks.format_version("tuning", tuning["version"], PAGE_TUNING_VERSION)
        adapter = checks.record("adapter", tuning["adapter"], needs=_HOME_KEYS)
        home = {key: checks.text(key, adapter[key]) for key in _HOME_KEYS}
        records = {key: checks.listed(key, tuning.get(key, [])) for key in ("winners", "trials")}
        if tuning["spec"] != spec_digest(spec):
            return Destination(path.name, arch, home=home)
        winners = {
            bool(w.schedule.decode): w for w in (_winner(x, spec) for x in records["winners"])
        }
        tried = frozenset(map(_decodes, records["trials"]))
    except Error as error:
        raise InputError(f"The tuning in {choice} cannot be used: {error}") from error
    return Destination(path.name, arch, winners, home, tried.difference(winners))


def one_for_each_device(destinations: Sequence[Destination]) -> list[Destination]:
    """A module uses the first that it has for an adapter, so no other may hide a tuned one."""
    tuned = [each for each in destinations if each.winners or each.failures]
    for first, second in combinations(tuned, 2):
        if first.home and first.home == second.home:
            raise InputError(
                f"{first.name} and {second.name} both tune this spec for the adapter "
                f"{checks.shown(' '.join(first.home.values()))}, and a module would use only one. "
                "Pass the later result alone: its page tried the earlier one's winners too, if it "
                "was emitted with them."
            )
    homes = [each.home for each in tuned]
    return [each for each in destinations if each in tuned or each.home not in homes]


def _decodes(trial: object) -> bool:
    schedule = checks.record("trial", trial, needs=["schedule"])["schedule"]
    return bool(checks.record("schedule", schedule).get("decode"))


def _winner(value: object, spec: Spec) -> Winner:
    record = checks.record("winner", value, needs=("arch", "schedule"))
    schedule = checks.record("schedule", record["schedule"], list(vars(Schedule())))
    winner = Winner(_named(read_arch(record["arch"])), Schedule(**schedule))
    checks.one_of("A winner's target", winner.arch.target, ("wgsl",))
    family, _ = choose(spec, winner.arch, winner.schedule)
    return replace(winner, schedule=replace(winner.schedule, decode=family.decodes))


def _named(arch: Arch) -> Arch:
    """The preset that equals `arch`, so that the source says how to make it again."""
    return next((p for p in PRESETS.values() if p == replace(arch, name=p.name)), arch)
