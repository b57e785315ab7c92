"""The page that checks and times a module's kernels, and schedules near theirs, in a browser."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace

from attngen.base.errors import UnsupportedError
from attngen.compiler.families import choose, schedule_of
from attngen.compiler.families.decoding import DECODE_QUERIES
from attngen.compiler.source.jinja import render
from attngen.hosts.bundles import Bundle, Destination, carried, code_of
from attngen.hosts.destinations import PAGE_TUNING_VERSION, spec_digest
from attngen.hosts.javascript import literal
from attngen.hosts.page.cases import Tables, check_cases, mask_picture, timing_case
from attngen.program import Program, Record
from attngen.program.arch import DEVICE_FILE_VERSION, MOBILE, PRESETS, Arch
from attngen.program.schedule import K_ROTATIONS, Schedule, Shape
from attngen.spec import Spec, spec_record

# For each arch and each of prefill and decode.
_MOST_NEIGHBOURS = 6
_FEWER_REGISTERS = (64, 32)


def page_source(
    name: str, spec: Spec, bundles: list[Bundle], shape: Shape, inputs: Tables = None
) -> str:
    candidates = _Candidates(spec)
    listed = [
        {
            "arch": bundle.destination.name,
            "home": bundle.destination.home,
            "candidates": [candidates.add_bundled(bundle, p) for p in bundle.programs],
        }
        for bundle in bundles
    ]
    candidates.add_rivals(bundles)
    shapes = _timing_shapes(shape)
    kinds = sorted({record["kind"] for record in candidates.records}, reverse=True)
    shown = bundles[0].programs[-1]
    data = {
        "name": name,
        "spec": spec_record(spec),
        "digest": spec_digest(spec),
        "versions": {"device": DEVICE_FILE_VERSION, "tuning": PAGE_TUNING_VERSION},
        "bundles": listed,
        "candidates": candidates.records,
        "checks": check_cases(spec, shown.manifest, inputs),
        "timings": {k: timing_case(spec, shown.manifest, inputs, shapes[k]) for k in kinds},
        "mask": mask_picture(spec, shown.manifest, inputs, shapes[_kind(shown)]),
    }
    return render("hosts/page/index.html.jinja", data=literal(data))


def _timing_shapes(shape: Shape) -> dict[str, Shape]:
    """The user's shape times the kernel that it suits, and the other gets the same keys."""
    if shape.q_len > DECODE_QUERIES:
        return {"prefill": shape, "decode": shape._replace(q_len=1)}
    return {"prefill": shape._replace(q_len=min(shape.kv_len, 1024)), "decode": shape}


def _kind(program: Program) -> str:
    return "decode" if program.manifest["schedule"].get("decode") else "prefill"


class _Candidates:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._centres: list[tuple[str, Arch, Schedule]] = []
        self._indices: dict[str, int] = {}
        self.records: list[Record] = []

    def add_bundled(self, bundle: Bundle, program: Program) -> int:
        destination, schedule = bundle.destination, Schedule(**program.manifest["schedule"])
        arch = destination.arch
        winner = destination.winners.get(bool(schedule.decode))
        if winner and self._built(winner.arch, winner.schedule) == program:
            # The search goes on from the winner, and from what the device would get without it.
            self._add_default(destination.name, arch, schedule)
            arch = winner.arch
        self._centres.append((destination.name, arch, schedule))
        return self._add(destination.name, arch, program)

    def add_rivals(self, bundles: list[Bundle]) -> None:
        # Most visitors' devices offer more than `portable`, and should be tuned for that.
        if len(bundles) == 1:
            for _, _, schedule in list(self._centres):
                desktop = self._add_default("desktop", PRESETS["desktop"], schedule)
                if desktop.manifest["requires"]["subgroup_size"] > MOBILE.subgroup_size:
                    self._add_default(MOBILE.name, MOBILE, schedule)
        for label, arch, centre in self._centres:
            for lighter in _with_fewer_registers(self._spec, arch, centre):
                self._add(label, lighter, self._built(lighter, _open(centre)), is_neighbour=True)
            for schedule in _neighbours(self._spec, arch, centre)[:_MOST_NEIGHBOURS]:
                self._add(label, arch, self._built(arch, schedule), is_neighbour=True)

    def _built(self, arch: Arch, schedule: Schedule) -> Program:
        return carried(
            "attention", self._spec, Destination(arch.name, arch), schedule, offsets=True
        )

    def _add_default(self, label: str, arch: Arch, like: Schedule) -> Program:
        kind = Schedule(decode=like.decode, batch_invariant=like.batch_invariant)
        default = schedule_of(*choose(self._spec, arch, kind))
        self._centres.append((label, arch, default))
        self._add(label, arch, program := self._built(arch, default))
        return program

    def _add(self, label: str, arch: Arch, program: Program, *, is_neighbour: bool = False) -> int:
        if (code := code_of(program)) not in self._indices:
            self._indices[code] = len(self.records)
            about = dict(label=label, kind=_kind(program), is_neighbour=is_neighbour)
            self.records.append(asdict(program) | about | {"arch": arch.to_dict()})
        return self._indices[code]


def _open(schedule: Schedule) -> Schedule:
    """With its numbers left to the family."""
    return replace(schedule, decode=None, tile_q=None, tile_kv=None, threads=None, lanes=None)


def _with_fewer_registers(spec: Spec, arch: Arch, centre: Schedule) -> Iterator[Arch]:
    """A GPU that spills gains nothing from one step of one knob, and much from these."""
    held = _floats_held(spec, arch, centre)
    for registers in (count for count in _FEWER_REGISTERS if count < held):
        lighter = replace(arch, name="DEVICE.json", registers=registers)
        with contextlib.suppress(UnsupportedError):
            if (fewer := _floats_held(spec, lighter, _open(centre))) < held:
                held = fewer
                yield lighter


def _floats_held(spec: Spec, arch: Arch, schedule: Schedule) -> int:
    """Of Q and output, in a thread. Matrices do not count: their layout is the driver's."""
    teams = choose(spec, arch, schedule)[1].details.get("teams")
    return teams.registers if teams else 0


def _neighbours(spec: Spec, arch: Arch, centre: Schedule) -> list[Schedule]:
    """One knob turned by one step. Where the others cannot stay, the family chooses them."""
    found: dict[Schedule, None] = {centre: None}
    for change in _changes(spec, arch, centre):
        for base in (centre, _open(centre)):
            with contextlib.suppress(UnsupportedError):
                found[schedule_of(*choose(spec, arch, replace(base, **change)))] = None
                break
    return list(found)[1:]


def _changes(spec: Spec, arch: Arch, centre: Schedule) -> Iterator[Record]:
    if centre.k_rotation:
        yield from ({"k_rotation": other} for other in K_ROTATIONS if other != centre.k_rotation)
    family, _ = choose(spec, arch, centre)
    for knob, values in reversed(family.knobs.items()):
        now = getattr(centre, knob) or 0
        nearest = [*(v for v in values if v < now)][-1:] + [v for v in values if v > now][:1]
        yield from ({knob: value} for value in nearest)
