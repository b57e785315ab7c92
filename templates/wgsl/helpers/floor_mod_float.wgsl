// Python's %, with 0 for a zero divisor. Division is inexact, so the remainder is corrected.
fn floor_mod_float(a: f32, b: f32) -> f32 {
  let rest = fma(-floor(a / b), b, a);
  let along = rest * sign(b);
  return select(rest + b * (f32(along < 0.0) - f32(along >= abs(b))), 0.0, b == 0.0);
}
