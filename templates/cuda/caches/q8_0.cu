// ggml's q8_0: a float16 step, and 32 signed bytes that count steps.
DEVICE float decoded(const Stored* row, int column) {
  const Stored* block = row + column / 32 * BLOCK_BYTES;
  return step_of(block) * (signed char)__ldg(block + 2 + column % 32);
}

DEVICE float block_step(float extreme) { return __fdiv_rn(fabsf(extreme), 127.0f); }

DEVICE void store_steps(Stored* bytes, int lane, float steps) {
  bytes[lane] = int(roundf(fminf(fmaxf(steps, -127.0f), 127.0f)));
}
