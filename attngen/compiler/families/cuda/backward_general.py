"""Gradients without tensor cores: float32 arithmetic on square tiles of pairs, for every spec.

A block owns the gradients of one tile of rows or of keys, and visits the other side's tiles. A
thread has four of the owned ones, and with its `lanes` neighbours, all of their columns.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from attngen.compiler.families.base import (
    WITH_DROPOUT,
    Family,
    Plan,
    Tiling,
    ceil_div,
    require,
    require_fit,
)
from attngen.compiler.families.wgsl.storage import alignments
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, chosen_fields
from attngen.spec import Spec, value_dim

_TILE = 32
_GROUPS = _TILE // 4
# Four-element vectors of each row that are staged at a time.
_CHUNK = 4
# Floats of gradient in a thread, beyond which a tile gets more threads.
_REGISTER_BUDGET = 64
# Two numbers for each pair, both sides' chunks, the rows' statistics, and a vote.
_SHARED_BYTES = 8 * _TILE**2 + 2 * _CHUNK * (_TILE + 1) * 16 + 16 * _TILE + 32


class CudaBackward(Family):
    name = "backward_general"
    target = "cuda"
    template = "cuda/backward.cu.jinja"
    accepts = WITH_DROPOUT - {"page_table"}
    knobs: ClassVar = {}
    k_rotations = ("prepass",)
    summary = "Scores are computed anew, in float32 and without tensor cores"

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        sums = _TILE * (spec.head_dim + value_dim(spec))
        for threads in (64, 128, 256):
            if sums <= threads * _REGISTER_BUDGET or 2 * threads > min(arch.max_threads, 256):
                yield Schedule(
                    tile_q=_TILE, tile_kv=_TILE, threads=threads, lanes=threads // _GROUPS
                )

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        offered = [Tiling(**chosen_fields(x)) for x in self.candidates(spec, arch, Schedule())]
        require(replace(tiling, k_rotation=None) in offered, "has no other tiles than its own")
        require_fit(arch, tiling.threads, _SHARED_BYTES)
        dims = dict(k=spec.head_dim, v=value_dim(spec))
        return Plan(
            **vars(tiling),
            shared_bytes=_SHARED_BYTES,
            alignments=alignments(spec),
            details=dict(
                chunk=_CHUNK,
                patches={name: ceil_div(dim, 4 * tiling.lanes) for name, dim in dims.items()},
            ),
        )
