const UNIT = 1.0;

fn decoded(x: Stored) -> vec4f { return centred_fields(x, 0u, 8u, 0x80u); }

fn encoded(x: vec4f) -> vec4u {
  let whole = vec4i(round(clamp(x, vec4f(-128.0), vec4f(127.0))));
  return select(vec4u(whole) & vec4u(0xffu), vec4u(), are_nan(x));
}
