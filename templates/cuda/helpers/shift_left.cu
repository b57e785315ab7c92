DEVICE int shift_left(int a, int count) {
  return unsigned(count) < 32 ? unsigned(a) << count : 0;
}
