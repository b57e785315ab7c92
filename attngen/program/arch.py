"""What a device offers, as data."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from attngen.base import checks, files
from attngen.base.errors import InputError

TARGETS = ("wgsl", "cuda")
DEVICE_FILE_VERSION = 1

MATRIX_TYPES = ("f16", "f32")
# Floats of Q and output in a thread. More than this spills on most GPUs.
REGISTER_BUDGET = 128

ArchChoice = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Arch:
    name: str
    target: str
    features: tuple[str, ...] = ()
    shared_bytes: int
    max_threads: int
    subgroup_size: int = 0
    storage_buffers: int = 0
    matrix_size: int = 0
    """The rows and columns of a subgroup matrix."""
    matrix_types: tuple[str, ...] = ("f16",)
    """What matrices of that size can multiply. Their sums are always f32."""
    registers: int = REGISTER_BUDGET
    """The floats of Q and output that a WGSL thread should hold."""

    def within(self, limit: "Arch") -> "Arch":
        """What both this and `limit` offer."""
        types = tuple(name for name in limit.matrix_types if name in self.matrix_types)
        usable = [name for name in self.features if types or name != SUBGROUP_MATRIX]
        return replace(
            limit,
            features=tuple(name for name in limit.features if name in usable),
            matrix_types=types or limit.matrix_types,
            registers=min(self.registers, limit.registers),
            **{name: min(getattr(self, name), getattr(limit, name)) for name in _LIMITS},
        )

    def to_dict(self) -> dict[str, Any]:
        """Stored tuning results are found by this, so a field that is new must not alter it."""
        return {k: v for k, v in asdict(self).items() if v != _LATER_FIELDS.get(k)}


_LIMITS = ("shared_bytes", "max_threads", "subgroup_size", "storage_buffers", "matrix_size")
_LATER_FIELDS = {"matrix_size": 0, "matrix_types": ("f16",), "registers": REGISTER_BUDGET}
SUBGROUP_MATRIX = "chromium-experimental-subgroup-matrix"


def offers_text(record: Mapping[str, Any]) -> str:
    """What a reader most wants to know of `Arch.to_dict`."""
    offers = [*record["features"], f"{record['shared_bytes'] // 1024} KiB shared"]
    return ", ".join(offers + [f"{record['subgroup_size']} lanes"] * bool(record["subgroup_size"]))


def cuda_arch(capability: int, shared_bytes: int) -> Arch:
    # wgmma exists on Hopper alone: later chips dropped it.
    offered = {"mma_k8": capability >= 75, "mma": capability >= 80, "wgmma": capability == 90}
    return Arch(
        name=f"sm_{capability}",
        target="cuda",
        features=tuple(name for name, present in offered.items() if present),
        shared_bytes=shared_bytes,
        max_threads=1024,
        subgroup_size=32,
    )


PORTABLE = Arch(
    name="portable", target="wgsl", shared_bytes=16384, max_threads=256, storage_buffers=8
)
# Without shader-f16, which some phones lack, and which only spares a conversion.
MOBILE = replace(PORTABLE, name="mobile", features=("subgroups",), subgroup_size=8, registers=64)
_DESKTOP = replace(
    PORTABLE,
    name="desktop",
    features=("shader-f16", "subgroups"),
    shared_bytes=32768,
    subgroup_size=32,
)
_DAWN_MATRIX = replace(
    _DESKTOP,
    name="dawn-matrix",
    features=(*_DESKTOP.features, SUBGROUP_MATRIX),
    shared_bytes=49152,
    matrix_size=16,
)
_APPLE_MATRIX = replace(
    _DAWN_MATRIX, name="apple-matrix", shared_bytes=32768, matrix_size=8, matrix_types=("f32",)
)
_WGSL = (PORTABLE, MOBILE, _DESKTOP, _DAWN_MATRIX, _APPLE_MATRIX)
# The KiB of shared memory that a block may have.
_CHIPS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_CUDA = [cuda_arch(sm, 1024 * kib) for sm, kib in _CHIPS.items()]
PRESETS = {arch.name: arch for arch in (*_WGSL, *_CUDA)}
_DEFAULTS = {"wgsl": "portable", "cuda": "sm_80"}


def resolve_arch(choice: ArchChoice, target: str | None) -> Arch:
    """The preset or device file that `choice` names; the target's default for None."""
    if target is not None:
        checks.one_of("target", target, TARGETS)
    if choice is None:
        return PRESETS[_DEFAULTS[target or "wgsl"]]
    if isinstance(choice, str) and choice in PRESETS:
        offered = [PRESETS[choice]]
    elif isinstance(choice, str | os.PathLike) and os.path.exists(choice):
        offered = _read_device_file(Path(choice))
    else:
        raise InputError(
            f"arch must be one of {', '.join(PRESETS)} or a file from `attngen devices --json`; "
            f"found {checks.shown(choice)}.{checks.suggestion(choice, PRESETS)}"
        )
    for arch in offered:
        if target in (None, arch.target):
            return arch
    raise InputError(
        f"arch {os.fspath(choice)!r} describes no {target or 'usable'} device. "
        "Choose an arch and a target that match."
    )


def _read_device_file(path: Path) -> list[Arch]:
    document = files.read_json(path)
    try:
        # Other keys are let be: a browser's file holds its timings, too.
        document = checks.record("file", document, needs=("devices", "version"))
        checks.format_version("file", document["version"], DEVICE_FILE_VERSION)
        return [
            read_arch(checks.record("device", device, needs=["arch"])["arch"])
            for device in checks.listed("devices", document["devices"])
        ]
    except InputError as error:
        raise InputError(
            f"{path} is not a device file, such as `attngen devices --json` writes: {error}"
        ) from error


def _feature(value: object) -> str:
    """One that attngen does not know is harmless, unless it was meant to be one that it does."""
    name = checks.text("Each of arch features", value)
    known = sorted({feature for arch in PRESETS.values() for feature in arch.features})
    if name not in known and (meant := [x for x in known if checks.is_slip(name, x)]):
        raise InputError(f"Unknown feature {checks.shown(name)}. Did you mean {meant[0]!r}?")
    return name


def read_arch(value: object) -> Arch:
    needs = ("target", *(name for name in _LIMITS if name != "matrix_size"))
    record = checks.record("arch", value, [field.name for field in fields(Arch)], needs)
    checks.text("arch name", record.get("name", ""))
    features = checks.listed("arch features", record.get("features", []))
    limits = {n: checks.integer(f"arch {n}", record.get(n, 0), 0, 2**32 - 1) for n in _LIMITS}
    for name in ("subgroup_size", "matrix_size"):
        if limits[name].bit_count() > 1 or limits[name] > 128:
            raise InputError(
                f"arch {name} must be 0 or a power of two up to 128; found {limits[name]}."
            )
    types = checks.listed("arch matrix_types", record.get("matrix_types", ["f16"]))
    registers = record.get("registers", REGISTER_BUDGET)
    return Arch(
        # The name reaches emitted comments, so it is never taken from a file.
        name="DEVICE.json",
        target=checks.one_of("arch target", record["target"], TARGETS),
        features=tuple(map(_feature, features)),
        matrix_types=tuple(checks.one_of("Each of matrix_types", x, MATRIX_TYPES) for x in types),
        registers=checks.integer("arch registers", registers, 16, REGISTER_BUDGET),
        **limits,
    )
