// ggml's q4_0: a float16 step, and 16 bytes. Byte j holds elements j and j + 16, as steps plus 8.
DEVICE float decoded(const Stored* row, int column) {
  const Stored* block = row + column / 32 * BLOCK_BYTES;
  return step_of(block) * ((__ldg(block + 2 + column % 16) >> column % 32 / 16 * 4 & 15) - 8);
}

DEVICE float block_step(float extreme) { return extreme * -0.125f; }

DEVICE void store_steps(Stored* bytes, int lane, float steps) {
  const int low = fminf(fmaxf(steps + 8.5f, 0.0f), 15.0f), high = __shfl_xor_sync(0xffffffffu, low, 16);
  if (lane < 16) bytes[lane] = low | high << 4;
}
