// 1 / 2pi in fixed point: 32 bits before the point, and 192 after it.
__constant__ unsigned TURNS_PER_RADIAN[] = {
    0x00000000, 0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410};

// The sine of x plus some quarter turns, to 2^-23 for every x. Unlike sinf, it has no branch and no
// stack frame. x is a 24-bit integer times a power of two, and that power picks the 64 bits of
// 1 / 2pi that make neither whole turns nor too little to matter.
DEVICE float shifted_sine(float x, unsigned quarters) {
  const unsigned bits = __float_as_uint(x), digits = (bits & 0x7fffffu) | 0x800000u;
  const unsigned start = max((bits >> 23) & 0xffu, 118u) - 118u;
  const unsigned* words = TURNS_PER_RADIAN + start / 32;
  const unsigned turns = digits * __funnelshift_l(words[1], words[0], start) +
                         __umulhi(digits, __funnelshift_l(words[2], words[1], start));
  const bool is_small = fabsf(x) < 0.75f;
  const unsigned phase = is_small ? 0u : x < 0.0f ? 0u - turns : turns;
  // Series about the nearest quarter turn. The product with 0 turns an infinite x into NaN.
  const unsigned nearest = (phase + 0x20000000u) >> 30, quarter = nearest + quarters;
  const float r = is_small ? x : fmaf(int(phase - (nearest << 30)), 1.46291808e-9f, x * 0.0f);
  const float y = r * r;
  const float c = 1.0f + y * (-0.5f + y * (1.0f / 24 + y * (-1.0f / 720 + y * (1.0f / 40320))));
  const float s = r + r * y * (-1.0f / 6 + y * (1.0f / 120 + y * (-1.0f / 5040 + y * (1.0f / 362880))));
  const float size = quarter & 1u ? c : s;
  return quarter & 2u ? -size : size;
}

DEVICE float precise_sin(float x) {
  return shifted_sine(x, 0u);
}

DEVICE float precise_cos(float x) {
  return shifted_sine(x, 1u);
}
