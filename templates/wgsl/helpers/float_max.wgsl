// Keeps NaN, as numpy does and max does not. Only its bits are a sure sign of one.
fn float_max(a: f32, b: f32) -> f32 {
  return select(b, a, a > b || (bitcast<u32>(a) & 0x7fffffffu) > 0x7f800000u);
}
