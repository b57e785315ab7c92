fn float_power(base: f32, exponent: f32) -> f32 {
  // Whole exponents multiply, which keeps 10 ** 2 exact.
  if (exponent == floor(exponent) && abs(exponent) <= 64.0) {
    var result = 1.0;
    var square = base;
    for (var bits = u32(abs(exponent)); bits > 0u; bits >>= 1u) {
      if ((bits & 1u) != 0u) { result *= square; }
      square *= select(1.0, square, bits > 1u);
    }
    return select(result, 1.0 / result, exponent < 0.0);
  }
  // WGSL leaves pow undefined for a base of zero or less.
  if (base == 0.0) { return bitcast<f32>(select(0u, 0x7f800000u, exponent < 0.0)); }
  let size = pow(abs(base), exponent);
  if (base > 0.0) { return size; }
  let parity = fract(exponent * 0.5);
  let not_a_number = bitcast<f32>(bitcast<u32>(size) | 0x7fc00000u);
  return select(select(not_a_number, -size, parity == 0.5), size, parity == 0.0);
}
