DEVICE float decoded(const Stored* row, int column) {
  return __uint_as_float(unsigned(__ldg(row + column)) << 16);
}

DEVICE Stored encoded(float x) {
  return x != x ? 0x7fc0 : without_low_bits(__float_as_uint(saturated(x, 0x1.fep127f)), 16);
}
