DEVICE float decoded(const Stored* row, int column) { return from_half(__ldg(row + column)); }
DEVICE Stored encoded(float x) { return to_half(x); }
