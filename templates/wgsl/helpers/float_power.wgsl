// It has one exit, or else FXC would not let its result steer a barrier.
fn float_power(base: f32, exponent: f32) -> f32 {
  var result = 1.0;
  if (exponent == floor(exponent) && abs(exponent) <= 64.0) {
    // Whole exponents multiply, which keeps 10 ** 2 exact.
    var square = base;
    for (var bits = u32(abs(exponent)); bits > 0u; bits >>= 1u) {
      if ((bits & 1u) != 0u) { result *= square; }
      square *= select(1.0, square, bits > 1u);
    }
    result = select(result, 1.0 / result, exponent < 0.0);
  } else if (base == 0.0) {
    // WGSL leaves pow undefined for a base of zero or less.
    result = bitcast<f32>(select(0u, 0x7f800000u, exponent < 0.0));
  } else {
    let size = pow(abs(base), exponent);
    let parity = fract(exponent * 0.5);
    let not_a_number = bitcast<f32>(bitcast<u32>(size) | 0x7fc00000u);
    result = select(select(not_a_number, -size, parity == 0.5), size, parity == 0.0 || base > 0.0);
  }
  return result;
}
