// Python's %, with 0 for a zero divisor.
DEVICE int floor_mod(int a, int b) {
  if (b == 0) return 0;
  const int rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
