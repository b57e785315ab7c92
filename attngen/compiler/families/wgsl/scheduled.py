"""WGSL for mixed batches: a first pass hands tiles of few queries to the decoding code."""

import contextlib
from dataclasses import replace

from attngen.base.errors import UnsupportedError
from attngen.compiler.families.base import Family, Mix, Plan, Tiling, ceil_div
from attngen.compiler.lowering import lower
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, chosen_fields
from attngen.spec import Spec, is_packed
from attngen.spec.rope import switch_position

# q, k, v, out, the schedule, and one that all the small tables can share.
_BINDINGS = 6
# Streaming a pair takes about twice as long, so it pays well before a tile is half empty.
_TILE_TO_FEW = 4


def with_schedule(spec: Spec, arch: Arch, plan: Plan, streamer: Family) -> Plan:
    """`plan` itself, if all sequences have equally many queries or a schedule cannot serve them."""
    is_mixed = is_packed(spec) or "q_lens" in spec.takes
    if not is_mixed or spec.block_size or _bindings(spec) > arch.storage_buffers:
        return plan
    for candidate in streamer.candidates(spec, arch, Schedule()):
        tiling = Tiling(**chosen_fields(candidate))
        # Both passes skip keys by the tiles of the first.
        tiling = replace(tiling, tile_kv=plan.tile_kv * ceil_div(tiling.tile_kv, plan.tile_kv))
        with contextlib.suppress(UnsupportedError):
            stream = streamer.plan(spec, arch, tiling)
            return replace(
                plan,
                stream=replace(stream, details=stream.details | {"joins_teams": False}),
                mix=Mix(few_queries=max(plan.tile_q // _TILE_TO_FEW, 1)),
                template="wgsl/scheduled.wgsl.jinja",
                shared_bytes=max(plan.shared_bytes, stream.shared_bytes),
                features=tuple(dict.fromkeys(plan.features + stream.features)),
                subgroup_size=max(plan.subgroup_size, stream.subgroup_size),
            )
    return plan


def _bindings(spec: Spec) -> int:
    """A large table keeps one of its own: sharing would copy it at each call, if it even fitted."""
    lowered, switches = lower(spec), bool(spec.rope and switch_position(spec.rope))
    large = sum(table.rank > 2 for table in lowered.tables.values())
    return _BINDINGS + large + ("lse" in spec.takes) + lowered.bounds.opaque + switches
