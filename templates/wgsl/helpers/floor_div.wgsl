// Python's //, with 0 for a zero divisor. Unsigned, since drivers differ on negative operands.
fn floor_div(a: i32, b: i32) -> i32 {
  let size = max(u32(abs(b)), 1u);
  let negative = (a < 0) != (b < 0);
  let whole = i32((u32(abs(a)) + select(0u, size - 1u, negative)) / size);
  return select(select(whole, -whole, negative), 0, b == 0);
}
