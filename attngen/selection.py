"""Which schedule a call runs with: the caller's, a tuned one, or the default for its shape."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from attngen import tuning_store
from attngen.arch import Arch
from attngen.call import Call
from attngen.errors import Error
from attngen.families import choose
from attngen.placement import usable_arch
from attngen.runtime.device import Device
from attngen.schedule import Schedule, leaves_kind_open
from attngen.spec import Spec, value_dim
from attngen.tuning_store import Bucket

DECODE_QUERIES = 16
# Output elements. The partial results of more would not fit in WebGPU's default binding.
_MOST_DECODED = 2**25 - 2**20

Winners = Mapping[Bucket, Schedule]


class Shape(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int


def shape_of(call: Call) -> Shape:
    """Packed sequences count by their mean length."""
    batch = max(call.batch, 1)
    q_len, kv_len = (
        -(-length // batch) if f"cu_seqlens_{side}" in call.arrays else length
        for side, length in (("q", call.q_len), ("kv", call.kv_len))
    )
    return Shape(batch, call.heads, q_len, kv_len)


def has_room_to_decode(spec: Spec, shape: Shape) -> bool:
    return shape.batch * shape.heads * shape.q_len * (value_dim(spec) + 8) <= _MOST_DECODED


def suits_decoding(spec: Spec, shape: Shape) -> bool:
    return shape.q_len <= DECODE_QUERIES and has_room_to_decode(spec, shape)


def winner_for(spec: Spec, shape: Shape, winners: Winners) -> Schedule | None:
    winner = winners.get(tuning_store.bucket_of(*shape))
    # It may have been tuned on a smaller shape of the same bucket.
    return None if winner and winner.decode and not has_room_to_decode(spec, shape) else winner


def schedule_for(spec: Spec, shape: Shape, wanted: Schedule, winners: Winners) -> Schedule:
    if not leaves_kind_open(wanted):
        return wanted
    if wanted.k_rotation is None and (winner := winner_for(spec, shape, winners)):
        return winner
    return replace(wanted, decode=True) if suits_decoding(spec, shape) else wanted


@lru_cache(maxsize=256)
def tuning_key(spec: Spec, device: Device, limit: Arch | None) -> dict[str, Any]:
    return tuning_store.key_of(device.name, device.driver, usable_arch(device, limit), spec)


def tuned_schedules(spec: Spec, device: Device, limit: Arch | None) -> Winners:
    """The stored winners. One that no family serves, as from an edited file, is passed over."""
    stored = tuning_store.winners(tuning_key(spec, device, limit))
    return _served(spec, usable_arch(device, limit), tuple(stored.items())) if stored else {}


@lru_cache(maxsize=256)
def _served(spec: Spec, arch: Arch, stored: tuple[tuple[Bucket, Schedule], ...]) -> Winners:
    served = {}
    for bucket, schedule in stored:
        with contextlib.suppress(Error):
            choose(spec, arch, schedule)
            served[bucket] = schedule
    return served
