DEVICE float decoded(const Stored* row, int column) { return __ldg(row + column); }
DEVICE Stored encoded(float x) { return saturated(x, 0x1.fffffep127f); }
