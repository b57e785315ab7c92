"""Which schedule a call runs with: the caller's, a tuned one, or the default for its shape."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from attngen.base.errors import Error
from attngen.compiler.families import choose, families_of
from attngen.compiler.families.cells import fits_cells
from attngen.compiler.families.decoding import MOST_DECODED, suits_decoding
from attngen.dispatch import tuned
from attngen.dispatch.devices import Site
from attngen.dispatch.tuned import Bucket
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.program.schedule import Schedule, Shape, chosen_fields, leaves_kind_open
from attngen.program.sheet import Sheet
from attngen.spec import Spec, value_dim
from attngen.spec.gradients import BackwardForm

Winners = Mapping[Bucket, Schedule]
# Up to this many, a decoding block spends longer on its start and its end than on its keys.
_SHORT_KEYS = 256


def has_room_to_decode(spec: Spec, shape: Shape) -> bool:
    return shape.batch * shape.heads * shape.q_len * (value_dim(spec) + 8) <= MOST_DECODED


def winner_for(spec: Spec, shape: Shape, winners: Winners) -> Schedule | None:
    winner = winners.get(tuned.bucket_of(*shape))
    # It may have been tuned on a smaller shape of the same bucket.
    return None if winner and winner.decode and not has_room_to_decode(spec, shape) else winner


class Defaults:
    """The schedules among which an untuned call chooses by its shape."""

    def __init__(self, spec: Spec, arch: Arch, wanted: Schedule, multiprocessors: int) -> None:
        family, first = choose(spec, arch, wanted)
        plans = {wanted: (family, first)}
        for tiles in family.alternatives(spec):
            name = tiles.family or family.name
            schedule = replace(tiles, family=name, k_rotation=wanted.k_rotation)
            with contextlib.suppress(Error):
                chosen = choose(spec, arch, schedule)
                fits_as_well = fits_cells(spec, chosen[1]) or not fits_cells(spec, first)
                if fits_as_well and chosen not in plans.values():
                    plans[schedule] = chosen
        self.prefills, self.decodes = tuple(plans), _decodes(spec, arch, wanted)
        self._one_wave = multiprocessors * spec.q_heads_per_kv
        self._offers = [
            (
                x,
                family.fewest_heads(spec, plan, multiprocessors),
                family.cost(spec, plan, multiprocessors),
            )
            for x, (family, plan) in plans.items()
        ]
        # A shape has mean lengths, and the formula takes the totals of packed sequences.
        lengths: dict[str, Formula] = {
            f"{side}_len": ["*", side, "batch" if f"cu_seqlens_{side}" in spec.takes else 1]
            for side in ("q", "kv")
        }
        sizes, suits = (("batch", "heads", "q", "kv"),), suits_decoding(spec, arch)
        self._suits_decoding = Sheet(lengths).compiled(sizes, suits, {})

    def for_shape(self, shape: Shape) -> Schedule:
        if self._suits_decoding((shape,)):
            is_short = shape.kv_len <= _SHORT_KEYS and shape.batch * shape.heads > self._one_wave
            return self.decodes[-1 if is_short else 0]
        heads = shape.batch * shape.heads
        costs = [cost(shape) if heads >= fewest else math.inf for _, fewest, cost in self._offers]
        return self.prefills[costs.index(min(costs))]

    def prefills_for(self, shape: Shape) -> tuple[Schedule, ...]:
        """Those that its batch could get, at any length."""
        return tuple(x for x, fewest, _ in self._offers if shape.batch * shape.heads >= fewest)


def _decodes(spec: Spec, arch: Arch, wanted: Schedule) -> tuple[Schedule, ...]:
    """The default, and then any for many short streams of keys."""
    default = replace(wanted, decode=True)
    with contextlib.suppress(Error):
        if small := choose(spec, arch, default)[0].for_short_streams(spec):
            choose(spec, arch, small := replace(small, k_rotation=wanted.k_rotation))
            return default, small
    return (default,)


@lru_cache(maxsize=256)
def defaults(spec: Spec, site: Site, wanted: Schedule) -> Defaults:
    """`wanted` leaves the kind open."""
    multiprocessors = site.device.values.get("multiprocessors", 1)
    return Defaults(spec, site.arch, wanted, multiprocessors)


def default_for(spec: Spec, site: Site, wanted: Schedule, shape: Shape) -> Schedule:
    """What a call runs when no winner serves it."""
    if not leaves_kind_open(wanted):
        return wanted
    return defaults(spec, site, wanted).for_shape(shape)


def winners_for(
    spec: Spec, site: Site, wanted: Schedule, backward: BackwardForm | None = None
) -> Winners:
    """A caller who sets any field of the schedule gets none."""
    return {} if chosen_fields(wanted) else tuned_schedules(spec, site, backward)


@lru_cache(maxsize=256)
def tuning_key(spec: Spec, site: Site, backward: BackwardForm | None = None) -> dict[str, Any]:
    return tuned.key_of(site.device.name, site.device.driver, site.arch, spec, backward)


def tuned_schedules(spec: Spec, site: Site, backward: BackwardForm | None = None) -> Winners:
    """The stored winners. One that no family serves, as from an edited file, is passed over."""
    stored = tuned.winners(tuning_key(spec, site, backward))
    return _served(spec, site.arch, tuple(stored.items()), backward) if stored else {}


@lru_cache(maxsize=256)
def _served(
    spec: Spec,
    arch: Arch,
    stored: tuple[tuple[Bucket, Schedule], ...],
    backward: BackwardForm | None,
) -> Winners:
    served = {}
    for bucket, schedule in stored:
        with contextlib.suppress(Error):
            choose(spec, arch, schedule, families_of(backward))
            served[bucket] = schedule
    return served
