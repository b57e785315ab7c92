// Python's //, with 0 for a zero divisor. Division is inexact, so the remainder has the last word.
fn floor_div_float(a: f32, b: f32) -> f32 {
  let whole = floor(a / b);
  let rest = fma(-whole, b, a) * sign(b);
  return select(whole - f32(rest < 0.0) + f32(rest >= abs(b)), 0.0, b == 0.0);
}
