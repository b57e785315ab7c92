// Python's %, with 0 for a zero divisor. Unsigned, since drivers differ on negative operands.
fn floor_mod(a: i32, b: i32) -> i32 {
  let size = max(u32(abs(b)), 1u);
  let rest = u32(abs(a)) % size;
  let distance = i32(select(rest, size - rest, rest != 0u && (a < 0) != (b < 0)));
  return select(distance, -distance, b < 0);
}
