fn int_power(base: i32, exponent: i32) -> i32 {
  var result = 1;
  var square = base;
  for (var rest = exponent; rest > 0; rest >>= 1u) {
    result *= select(1, square, (rest & 1) == 1);
    square *= square;
  }
  return result;
}
