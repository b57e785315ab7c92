"""A device that runs `apple-matrix` kernels, whose matrices and 32 lanes no CPU driver has.

The extension's types and functions become plain WGSL, and all else stays as it was emitted. A lane
holds one quad of each product, and the row and the columns that it takes.
"""

import re
from dataclasses import replace

from attngen.program.arch import PRESETS
from attngen.runtime import open_matrix_device
from attngen.runtime.webgpu.device import WebGpuDevice

EMULATION = """
var<private> own_row: u32;
var<private> own_quad: u32;
var<workgroup> ballots: array<atomic<u32>, SUBGROUPS>;

fn any_lane(subgroup: u32, holds: bool) -> bool {
  atomicStore(&ballots[subgroup], 0u);
  workgroupBarrier();
  atomicOr(&ballots[subgroup], u32(holds));
  workgroupBarrier();
  return atomicLoad(&ballots[subgroup]) != 0u;
}

fn multiply_add(left: Left, right: Right, sums: Sums) -> Sums {
  return sums + right[0] * left[0] + right[1] * left[1];
}
"""


def _right(match):
    """Two matrices of four columns, each of which is the lane's quad of one of the eight rows."""
    order, tile, start, stride = match.groups()
    if order == "row":
        halves = [[f"({4 * half + i}) * {stride} + own_quad" for i in range(4)] for half in (0, 1)]
    else:
        halves = [
            [f"(4 * own_quad + {i}) * {stride} + {half}" for i in range(4)] for half in (0, 1)
        ]
    loads = [", ".join(f"{tile}[{start} + {place}]" for place in half) for half in halves]
    turn = "transpose" * (order == "col")
    return f"array({', '.join(f'{turn}(mat4x4f({quads}))' for quads in loads)});"


_ARGUMENTS = r"\(&([\w\[\]]+),\s+([^,]+),\s+(\w+)\);"
_REWRITES = {
    r"enable chromium_experimental_subgroup_matrix;": "",
    r"subgroup_matrix_left<f32, SIZE, SIZE>": "array<vec4f, 2>",
    r"subgroup_matrix_right<f32, SIZE, SIZE>": "array<mat4x4f, 2>",
    r"subgroup_matrix_result<f32, SIZE, SIZE>": "vec4f",
    r"@builtin\(subgroup_id\)[^{]*\{": "@builtin(local_invocation_index) invocation: u32) {"
    "let subgroup = invocation / 32; let member = invocation % 32;"
    "own_row = member % 8; own_quad = member / 8 % 2;",
    r"subgroupAny\(": "any_lane(subgroup, ",
    r"subgroupMatrixMultiplyAccumulate": "multiply_add",
    r"subgroupMatrixStore<row_major>\(&([\w\[\]]+),\s+([^,]+),\s+x,\s+(\w+)\);": (
        r"\1[\2 + own_row * \3 + own_quad] = x;"
    ),
    rf"subgroupMatrixLoad<Sums, row_major>{_ARGUMENTS}": r"\1[\2 + own_row * \3 + own_quad];",
    rf"subgroupMatrixLoad<Left, row_major>{_ARGUMENTS}": (
        r"array(\1[\2 + own_row * \3], \1[\2 + own_row * \3 + 1]);"
    ),
    rf"subgroupMatrixLoad<Right, (row|col)_major>{_ARGUMENTS}": _right,
}


class EmulatingDevice(WebGpuDevice):
    def __init__(self):
        super().__init__(open_matrix_device().handle, PRESETS["apple-matrix"])

    def load(self, program):
        source = program.source
        for pattern, replacement in _REWRITES.items():
            source, count = re.subn(pattern, replacement, source)
            assert count, pattern
        return super().load(replace(program, source=source + EMULATION))
