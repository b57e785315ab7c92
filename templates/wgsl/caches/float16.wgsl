fn decoded(x: Stored) -> vec4f { return vec4f(unpack2x16float(x.x), unpack2x16float(x.y)); }
fn encoded(x: vec4f) -> vec4u { return half_bits(x); }
