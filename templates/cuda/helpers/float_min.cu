// Keeps NaN, as numpy does and fminf does not.
DEVICE float float_min(float a, float b) {
  return a < b || a != a ? a : b;
}
