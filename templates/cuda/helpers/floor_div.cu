// Python's //, with 0 for a zero divisor.
DEVICE int floor_div(int a, int b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
