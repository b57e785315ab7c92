// Keeps an expression from being evaluated, and perhaps rejected, by the compiler.
fn runtime_int(x: i32) -> i32 {
  var unknown = x;
  return unknown;
}
