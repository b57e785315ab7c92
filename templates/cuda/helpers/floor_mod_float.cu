// Python's %, with 0 for a zero divisor.
DEVICE float floor_mod_float(float a, float b) {
  if (b == 0.0f) return 0.0f;
  const float rest = fmaf(-floorf(a / b), b, a);
  return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}
