fn decoded(x: Stored) -> vec4f {
  return bitcast<vec4f>(vec4u(x.x << 16u, x.x & 0xffff0000u, x.y << 16u, x.y & 0xffff0000u));
}

fn encoded(x: vec4f) -> vec4u {
  let size = without_low_bits(min(magnitude_bits(x), vec4u(0x7f7f0000u)), 16u);
  return select(size | (sign_bits(x) << vec4u(15u)), vec4u(0x7fc0u), are_nan(x));
}
