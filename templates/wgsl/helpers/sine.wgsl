// The sine of x plus some quarter turns, to 2^-23 for every x. The built-in promises 11 bits, and
// only up to pi. x is a 24-bit integer times a power of two, and that power picks the 64 bits of
// 1 / 2pi that make neither whole turns nor too little to matter. Fast math cannot upset integers.
fn shifted_sine(x: f32, quarters: u32) -> f32 {
  let bits = bitcast<u32>(x);
  let exponent = (bits >> 23u) & 0xffu;
  let digits = (bits & 0x7fffffu) | 0x800000u;
  let start = max(exponent, 118u) - 118u;
  var words = vec3u(0x00000000u, 0x28be60dbu, 0x9391054au);
  words = select(words, vec3u(0x28be60dbu, 0x9391054au, 0x7f09d5f4u), start >= 32u);
  words = select(words, vec3u(0x9391054au, 0x7f09d5f4u, 0x7d4d3770u), start >= 64u);
  words = select(words, vec3u(0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u), start >= 96u);
  words = select(words, vec3u(0x7d4d3770u, 0x36d8a566u, 0x4f10e410u), start >= 128u);
  let speed = (words.xy << vec2u(start % 32u)) | ((words.yz >> vec2u(1u)) >> vec2u(31u - start % 32u));
  let turns = digits * speed.x + u32(f32(digits) * 0x1p-32 * f32(speed.y));
  let is_small = abs(x) < 0.75;
  let phase = select(select(turns, 0u - turns, x < 0.0), 0u, is_small);
  // Series about the nearest quarter turn.
  let nearest = (phase + 0x20000000u) >> 30u;
  let quarter = nearest + quarters;
  let r = select(f32(bitcast<i32>(phase - (nearest << 30u))) * 1.46291808e-9, x, is_small);
  let y = r * r;
  let c = 1.0 + y * (-0.5 + y * (1.0 / 24.0 + y * (-1.0 / 720.0 + y * (1.0 / 40320.0))));
  let s = r + r * y * (-1.0 / 6.0 + y * (1.0 / 120.0 + y * (-1.0 / 5040.0 + y * (1.0 / 362880.0))));
  let size = select(s, c, (quarter & 1u) != 0u);
  let not_a_number = bitcast<f32>(bits | 0x7fc00000u);
  return select(select(size, -size, (quarter & 2u) != 0u), not_a_number, exponent == 0xffu);
}

fn precise_sin(x: f32) -> f32 {
  return shifted_sine(x, 0u);
}

fn precise_cos(x: f32) -> f32 {
  return shifted_sine(x, 1u);
}
