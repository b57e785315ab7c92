// Whole exponents multiply, which keeps 10 ** 2 exact.
DEVICE float float_power(float base, float exponent) {
  if (exponent != floorf(exponent) || fabsf(exponent) > 64.0f) return powf(base, exponent);
  float result = 1.0f;
  for (int bits = fabsf(exponent); bits > 0; bits >>= 1, base *= base) {
    if (bits & 1) result *= base;
  }
  return exponent < 0.0f ? 1.0f / result : result;
}
