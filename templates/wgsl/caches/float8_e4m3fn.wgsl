// The bytes at bits 0 and 16, as halves 256 times too small. Only NaN carries into the exponent.
fn e4m3_halves(word: u32) -> vec2f {
  let size = (word & 0x007f007fu) << 7u;
  return unpack2x16float(size | ((size + 0x00800080u) & 0x40004000u) | ((word & 0x00800080u) << 8u));
}

fn decoded(x: Stored) -> vec4f { return vec4f(e4m3_halves(x), e4m3_halves(x >> 8u)).xzyw * 256.0; }

fn encoded(x: vec4f) -> vec4u {
  return select(small_float_bits(x, 448.0, 3u, 7u) | (sign_bits(x) << vec4u(7u)), vec4u(0x7fu), are_nan(x));
}
