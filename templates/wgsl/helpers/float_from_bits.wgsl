// A constant expression may not be infinite, but a call is none.
fn float_from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}
