fn shift_left(a: i32, count: i32) -> i32 {
  return select(0, a << u32(count), u32(count) < 32u);
}
