// Keeps an expression from being evaluated, and perhaps rejected, by the compiler.
fn runtime_float(x: f32) -> f32 {
  var unknown = x;
  return unknown;
}
