DEVICE float float_from_bits(unsigned bits) {
  return __uint_as_float(bits);
}
