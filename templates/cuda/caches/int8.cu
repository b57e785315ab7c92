// Two bytes as two float16: 128 more than each goes into the low bits of 1024.
DEVICE unsigned half_pair(unsigned short bytes) {
  unsigned pair = __byte_perm(bytes, 0x64, 0x4140) ^ 0x00800080u;
  asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
  return pair;
}

DEVICE float decoded(const Stored* row, int column) { return (signed char)__ldg(row + column); }
DEVICE Stored encoded(float x) { return x != x ? 0 : int(rintf(fminf(fmaxf(x, -128.0f), 127.0f))); }
