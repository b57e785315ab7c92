// ggml's q8_0: a float16 step, and 32 signed bytes that count steps.
const BLOCK_WORDS = 8u;

fn decoded(word: u32, low_bit: u32) -> vec4f { return centred_fields(word, 0u, 8u, 0x80u); }

fn block_step(extreme: f32) -> f32 { return precise_divide(abs(extreme), 127.0); }

// Halves round away from zero.
fn encoded(steps: vec4f) -> vec4u {
  let size = min(abs(steps), vec4f(127.0));
  let whole = vec4i(size) + vec4i(fract(size) >= vec4f(0.5));
  return vec4u(select(whole, -whole, steps < vec4f())) & vec4u(0xffu);
}
