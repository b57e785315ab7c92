// The Taylor series near zero; further out, formula 7.1.26 of Abramowitz and Stegun.
fn error_function(x: f32) -> f32 {
  let x2 = x * x;
  let series = fma(x2, fma(x2, fma(x2, fma(x2, 1.0 / 216.0, -1.0 / 42.0), 0.1), -1.0 / 3.0), 1.0);
  let t = 1.0 / fma(0.3275911, min(abs(x), 10.0), 1.0);
  let tail = fma(t, fma(t, fma(t, fma(t, 1.061405429, -1.453152027), 1.421413741), -0.284496736), 0.254829592);
  let far = sign(x) * (1.0 - t * tail * exp(-min(x2, 80.0)));
  return select(1.128379167 * x * series, far, x2 > 0.16);
}
