"""How a kernel divides its work."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from attngen.base import checks
from attngen.base.errors import InputError

K_ROTATIONS = ("inline", "prepass")
_LARGEST = 4096


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How a kernel computes. Fields left out are chosen; none changes what is computed.

    Attributes:
        decode: True for the kernel that splits the keys across the device, and False for the one
            that splits the queries. With no other field set, each call takes the one that suits it.
        family: The kernel family. Its names may change between releases.
        tile_q: Query rows in a block or workgroup.
        tile_kv: Keys staged in shared memory at a time.
        threads: Threads in a block or workgroup.
        lanes: Threads that split one row between them, in families without tensor cores.
        stages: Key tiles in flight, in families that pipeline their loads.
        k_rotation: Where RoPE rotates keys: "inline", in the attention pass, or in a "prepass".
        batch_invariant: Whether a sequence's bits must not depend on the others of its call.
    """

    decode: bool | None = None
    family: str | None = None
    tile_q: int | None = None
    tile_kv: int | None = None
    threads: int | None = None
    lanes: int | None = None
    stages: int | None = None
    k_rotation: str | None = None
    batch_invariant: bool | None = None

    def __post_init__(self) -> None:
        for name, value in chosen_fields(self).items():
            if name == "decode":
                object.__setattr__(self, name, checks.boolean(name, value))
            elif name == "batch_invariant":
                object.__setattr__(self, name, checks.boolean(name, value) or None)
            elif name == "k_rotation":
                checks.one_of(name, value, K_ROTATIONS)
            elif name != "family":
                object.__setattr__(self, name, checks.integer(name, value, 1, _LARGEST))
            elif not isinstance(value, str):
                raise InputError(f"family must be a name; found {checks.shown(value)}.")

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{k}={v!r}' for k, v in chosen_fields(self).items())})"


class Shape(NamedTuple):
    """The sizes by which a schedule is chosen."""

    batch: int
    heads: int
    q_len: int
    kv_len: int


def chosen_fields(schedule: Schedule) -> dict[str, Any]:
    return {name: value for name, value in vars(schedule).items() if value is not None}


def leaves_kind_open(schedule: Schedule) -> bool:
    """Whether each call may choose between the prefill and the decode kernel."""
    return chosen_fields(schedule).keys() <= {"k_rotation"}


def as_schedule(schedule: object, batch_invariant: bool | None = None) -> Schedule:
    if schedule is None:
        schedule = _OPEN
    elif not isinstance(schedule, Schedule):
        raise InputError(f"schedule must be an attngen.Schedule; found {checks.shown(schedule)}.")
    if batch_invariant is None:
        return schedule
    return replace(schedule, batch_invariant=batch_invariant)


_OPEN = Schedule()
