// Read as halves, the bytes come out this many times too small.
const UNIT = 256.0;

fn decoded(x: Stored) -> vec4f {
  // Only NaN carries into a byte's top bit, which becomes that of the exponent.
  let low = x & 0x7f7f7f7fu;
  let size = low | ((low + 0x01010101u) & 0x80808080u);
  let even = ((size << 7u) & 0x7f807f80u) | ((x << 8u) & 0x80008000u);
  let odd = ((size >> 1u) & 0x7f807f80u) | (x & 0x80008000u);
  return vec4f(unpack2x16float(even), unpack2x16float(odd)).xzyw;
}

fn encoded(x: vec4f) -> vec4u {
  return select(small_float_bits(x, 448.0, 3u, 7u) | (sign_bits(x) << vec4u(7u)), vec4u(0x7fu), are_nan(x));
}
