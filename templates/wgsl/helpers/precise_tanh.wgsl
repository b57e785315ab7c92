// The built-in overflows to NaN on some drivers, and loses its relative precision near zero.
fn precise_tanh(x: f32) -> f32 {
  let x2 = x * x;
  let near = x + x * x2 * fma(x2, fma(x2, fma(x2, 62.0 / 2835.0, -17.0 / 315.0), 2.0 / 15.0), -1.0 / 3.0);
  let far = 1.0 - 2.0 / (exp(2.0 * clamp(x, -10.0, 10.0)) + 1.0);
  return select(near, far, x2 > 0.0625);
}
