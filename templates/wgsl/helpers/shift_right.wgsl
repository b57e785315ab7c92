fn shift_right(a: i32, count: i32) -> i32 {
  return a >> min(u32(count), 31u);
}
