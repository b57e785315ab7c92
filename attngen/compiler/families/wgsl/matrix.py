"""WGSL on tensor cores, through Dawn's experimental subgroup matrices."""

from collections.abc import Iterator
from typing import ClassVar

from attngen.compiler.families.base import Family, Plan, Tiling, ceil_div, require, require_fit
from attngen.compiler.families.wgsl.storage import alignments, storage_of
from attngen.program.arch import PORTABLE, SUBGROUP_MATRIX, Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec, value_dim

_LARGEST_HEAD = 256
_MOST_STRIPS = 4
# Strips a subgroup, subgroups, and keys in a tile.
_SMALL_SHAPES = [(1, 4, 16), (2, 4, 16), (1, 2, 16)]
# Quads at the end of each row in workgroup memory.
_PADDING = 2
# Each is unrolled and holds registers.
_MOST_FETCHES = 64


class WgslMatrix(Family):
    name = "matrix"
    knobs: ClassVar = dict(
        tile_q=(32, 64, 128, 256), tile_kv=(16, 32, 48, 64), threads=(64, 128, 256)
    )
    target = "wgsl"
    template = "wgsl/matrix.wgsl.jinja"
    summary = "subgroup matrices, an experimental extension of Dawn's"
    needs = ("subgroups", SUBGROUP_MATRIX)

    def candidates(self, spec: Spec, arch: Arch, wanted: Schedule) -> Iterator[Schedule]:
        size, lanes = arch.matrix_size or 1, arch.subgroup_size or 1
        # Many rows should share each staged tile. Two strips also share each load of a matrix, but
        # only small heads leave registers for them.
        shapes = [(2, 4, 16)] if spec.head_dim + value_dim(spec) <= 128 else [(1, 8, 32)]
        shapes = (shapes if size == 16 else [(1, 4, 8)]) + _SMALL_SHAPES
        for strips, subgroups, tile_kv in shapes:
            rows = strips * size
            count = (wanted.threads or 0) // lanes or (wanted.tile_q or 0) // rows or subgroups
            yield Schedule(tile_q=count * rows, tile_kv=tile_kv, threads=count * lanes)

    def plan(self, spec: Spec, arch: Arch, tiling: Tiling) -> Plan:
        size, lanes, dims = arch.matrix_size, arch.subgroup_size, (spec.head_dim, value_dim(spec))
        matrix_type = _matrix_type(spec, arch)
        require(max(dims) <= _LARGEST_HEAD, f"takes only head sizes up to {_LARGEST_HEAD}")
        require(
            size in (8, 16) and lanes in (size, 2 * size, 4 * size),
            f"has no layout for matrices of {size} on {lanes} lanes",
        )
        tile_q, tile_kv, threads = tiling.tile_q, tiling.tile_kv, tiling.threads
        require(threads % lanes == 0, f"threads must be a multiple of {lanes}")
        subgroups, row_lanes = threads // lanes, lanes // size
        strips, spare = divmod(tile_q, subgroups * size)
        require(
            1 <= strips <= _MOST_STRIPS and not spare,
            f"with {threads} threads, tile_q must be 1 to {_MOST_STRIPS} times {subgroups * size}",
        )
        step = max(size, 4 * row_lanes)
        require(tile_kv % step == 0, f"tile_kv must be a multiple of {step}")

        blocks = [ceil_div(dim, size) for dim in dims]
        quads = [count * size // 4 for count in blocks]
        # A quad of scores has 16 bytes. Those of keys, values and weights have the matrices' type.
        quad_bytes = 8 if matrix_type == "f16" else 16
        shared_bytes = quad_bytes * tile_kv * sum(count + _PADDING for count in quads)
        shared_bytes += (16 + quad_bytes) * tile_q * (tile_kv // 4 + _PADDING)
        shared_bytes += 16 * ceil_div(subgroups, 4)
        require_fit(arch, threads, shared_bytes)
        fetches = [ceil_div(tile_kv * count, threads) for count in quads]
        require(
            sum(fetches) <= _MOST_FETCHES, f"{threads} threads are too few for tile_kv={tile_kv}"
        )
        return Plan(
            **vars(tiling),
            shared_bytes=shared_bytes,
            alignments=alignments(spec),
            features=("shader-f16",) * (matrix_type == "f16") + self.needs,
            subgroup_size=lanes,
            matrix_size=size,
            matrix_type=matrix_type,
            details=dict(
                strips=strips,  # Matrices of query rows in a subgroup.
                k_blocks=blocks[0],
                v_blocks=blocks[1],
                lane_quads=tile_kv // 4 // row_lanes,  # A lane's share of a row of scores.
                # The distances between the lanes of a row.
                shuffles=(1, 2)[: row_lanes.bit_length() - 1],
                k_fetches=fetches[0],
                v_fetches=fetches[1],
                # Bits are only moved, so nothing waits for a load until its tile is staged.
                storage=storage_of(spec.dtype, PORTABLE),
            ),
        )


def _matrix_type(spec: Spec, arch: Arch) -> str:
    """Any type widens to f32 exactly, so Apple's matrices, which sum f16 in f16, still serve."""
    if spec.dtype == "float16" and "f16" in arch.matrix_types and "shader-f16" in arch.features:
        return "f16"
    require("f32" in arch.matrix_types, f"has no matrices for {spec.dtype} on {arch.name}")
    return "f32"
