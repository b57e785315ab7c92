fn decoded(x: Stored) -> vec4f { return bytes_plus_1024(x ^ 0x80808080u) - 1152.0; }

fn encoded(x: vec4f) -> vec4u {
  let whole = vec4i(round(clamp(x, vec4f(-128.0), vec4f(127.0))));
  return select(vec4u(whole) & vec4u(0xffu), vec4u(), are_nan(x));
}
