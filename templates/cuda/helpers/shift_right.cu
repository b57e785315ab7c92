DEVICE int shift_right(int a, int count) {
  return a >> min(unsigned(count), 31u);
}
