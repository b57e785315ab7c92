// Two bytes as two float16.
DEVICE unsigned half_pair(unsigned short bytes) {
  unsigned pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
  // Moved into place, they are 256 times too small. Only NaN carries into the exponent.
  const unsigned apart = __byte_perm(bytes, 0, 0x4140), size = (apart & 0x007f007fu) << 7;
  pair = size | ((size + 0x00800080u) & 0x40004000u) | (apart & 0x00800080u) << 8;
  asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00u));
#endif
  return pair;
}

DEVICE float decoded(const Stored* row, int column) {
  return from_half(half_pair(__ldg(row + column)));
}

DEVICE Stored encoded(float x) {
  const float size = fminf(fabsf(x), 448.0f);
  const unsigned normal = without_low_bits(__float_as_uint(size), 20) - (120 << 3);
  const unsigned bits = size < 0x1p-6f ? unsigned(rintf(size * 512.0f)) : normal;
  return x != x ? 0x7f : bits | __float_as_uint(x) >> 31 << 7;
}
