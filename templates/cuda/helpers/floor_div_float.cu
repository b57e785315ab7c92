// Python's //, with 0 for a zero divisor. The quotient may have been rounded up to a whole number.
DEVICE float floor_div_float(float a, float b) {
  if (b == 0.0f) return 0.0f;
  const float whole = floorf(a / b), rest = fmaf(-whole, b, a);
  return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? whole - 1.0f : whole;
}
