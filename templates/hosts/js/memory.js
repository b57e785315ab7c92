// ---- Buffers ----

const MOST_UNIFORMS = 256;

// The buffers that a kernel owns. One that is replaced is dropped and never destroyed, since an
// encoder that has not been submitted yet may still use it.
class Memory {
  #scratch = new Map();
  #uniforms = new Map();
  // How often it has been destroyed.
  epoch = 0;

  constructor(device) {
    this.device = device;
    this.mostWork = mostWork(device);
    this.alignment = device.limits.minStorageBufferOffsetAlignment;
    const { maxStorageBufferBindingSize, maxBufferSize } = device.limits;
    this.largest = 16 * Math.floor(Math.min(maxStorageBufferBindingSize, maxBufferSize, 2 ** 32 - 1) / 16);
  }

  // Calls run in order, so they share scratch. WebGPU clears a new buffer.
  scratch(name, bytes) {
    this.#demandFit(name, bytes);
    let buffer = this.#scratch.get(name);
    if (!buffer || buffer.size < bytes) {
      const size = Math.max(bytes, 16, Math.min(2 * (buffer?.size ?? 0), this.largest));
      buffer = this.device.createBuffer({ label: `attngen ${name}`, size, usage: USAGE.STORAGE });
      this.#scratch.set(name, buffer);
    }
    return { name, buffer, offset: 0, bytes };
  }

  // Never rewritten: a write would reach every call that is still waiting for its submit.
  uniform(content) {
    const key = new Uint32Array(content).join();
    if (!this.#uniforms.has(key)) {
      if (this.#uniforms.size >= MOST_UNIFORMS) this.#uniforms.clear();
      this.#uniforms.set(key, filledBuffer(this.device, USAGE.UNIFORM, content));
    }
    return { buffer: this.#uniforms.get(key) };
  }

  binding(view) {
    if (!view.bytes) return { buffer: this.scratch(`empty ${view.name}`, 16).buffer };
    this.#demandFit(view.name, view.bytes);
    return { buffer: view.buffer, slot: view.slot, offset: view.offset, size: view.bytes };
  }

  #demandFit(name, bytes) {
    demand(bytes <= this.largest, () =>
      `${name} would need a binding of ${bytes} bytes, and this device allows ${this.largest}. ` +
      "Make it smaller, or request the device with deviceDescriptor(adapter).", "UnsupportedError");
  }

  destroy() {
    this.epoch++;
    for (const held of [this.#scratch, this.#uniforms]) {
      held.forEach((buffer) => buffer.destroy());
      held.clear();
    }
  }
}
