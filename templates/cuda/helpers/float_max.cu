// Keeps NaN, as numpy does and fmaxf does not.
DEVICE float float_max(float a, float b) {
  return a > b || a != a ? a : b;
}
