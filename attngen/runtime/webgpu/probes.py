"""Small shaders that test a device."""

COUNT = 100_000

COUNTING = """
@group(0) @binding(0) var<storage, read_write> cells: array<u32>;

@compute @workgroup_size(1)
fn main() {
  var state = 0u;
  var count = 0u;
  for (; count < cells[0]; count++) { state = state * 1664525u + 1013904223u; }
  cells[1] = count;
  cells[2] = state;
}
"""
LANE_WIDTH = """
@group(0) @binding(0) var<storage, read_write> widths: array<u32>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
  var width = 1u;
  for (var distance = 1u; distance < size; distance *= 2u) {
    let partner = subgroupShuffleXor(thread, distance);
    if (width == distance && partner == (thread ^ distance)) { width *= 2u; }
  }
  widths[thread] = width;
}
"""
