// Division may be off by 2.5 ulp, enough to make 6 / 3 fall short of 2. One more step mends it.
fn precise_divide(a: f32, b: f32) -> f32 {
  let quotient = a / b;
  let correction = fma(-quotient, b, a) / b;
  // The correction is NaN if either is infinite or b is 0. Fast math cannot ignore that in its bits.
  return select(quotient, quotient + correction,
                bitcast<u32>(abs(correction)) < bitcast<u32>(abs(quotient)));
}
