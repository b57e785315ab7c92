// One instruction, with a relative error of 2^-11: about that of the 16-bit weights.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
