// ggml's q4_0: a float16 step, and 16 bytes. Byte j holds elements j and j + 16, as steps plus 8.
const BLOCK_WORDS = 4u;

fn decoded(word: u32, low_bit: u32) -> vec4f { return centred_fields(word, low_bit, 4u, 0u); }

fn block_step(extreme: f32) -> f32 { return extreme * -0.125; }
fn encoded(steps: vec4f) -> vec4u { return vec4u(clamp(steps + 8.5, vec4f(), vec4f(15.0))); }
