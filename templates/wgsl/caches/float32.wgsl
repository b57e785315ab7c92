fn decoded(x: Stored) -> vec4f { return bitcast<vec4f>(x); }

fn encoded(x: vec4f) -> vec4u {
  return select(bitcast<vec4u>(clamp(x, vec4f(-0x1.fffffep+127f), vec4f(0x1.fffffep+127f))), bitcast<vec4u>(x), are_nan(x));
}
