// An engine's loop around the model module. Copies of recorded values stand in for its projections.
import { deviceDescriptor, layers, load } from "./model.js";

const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
const { heads, kv_heads, head_dim } = layers[0];
// The floats of one token: q, k and v side by side, and the output.
const [fusedWidth, outWidth] = [(heads + 2 * kv_heads) * head_dim, heads * head_dim];

// `recorded` is [layers, total, fusedWidth]. Returns [layers, total, outWidth].
export async function run(recorded, { prompt, total }) {
  const adapter = await navigator.gpu.requestAdapter();
  const device = await adapter.requestDevice(deviceDescriptor(adapter));
  const model = await load(device);
  const cache = model.createCache({ capacity: total, chunk: prompt });

  const source = device.createBuffer({ size: recorded.byteLength, usage: COPY_SRC | COPY_DST });
  device.queue.writeBuffer(source, 0, recorded);
  const size = 4 * layers.length * total * outWidth;
  const results = device.createBuffer({ size, usage: MAP_READ | COPY_DST });

  // One arena serves every layer: the fused projection, and after it the output.
  const outOffset = 4 * prompt * fusedWidth;
  const buffer = device.createBuffer({
    size: outOffset + 4 * prompt * outWidth,
    usage: STORAGE | COPY_SRC | COPY_DST,
  });
  const fromHead = (head) => ({ buffer, offset: 4 * head * head_dim, strides: [fusedWidth, head_dim, 1] });
  const arrays = {
    q: fromHead(0),
    k: fromHead(heads),
    v: fromHead(heads + kv_heads),
    out: { buffer, offset: outOffset },
  };

  function forward(step, tokens) {
    const [held] = cache.lengths;
    const encoder = device.createCommandEncoder();
    for (let layer = 0; layer < layers.length; layer++) {
      const row = layer * total + held;
      encoder.copyBufferToBuffer(source, 4 * row * fusedWidth, buffer, 0, 4 * tokens * fusedWidth);
      step.encode(encoder, layer);
      encoder.copyBufferToBuffer(buffer, outOffset, results, 4 * row * outWidth, 4 * tokens * outWidth);
    }
    device.queue.submit([encoder.finish()]);
  }

  forward(cache.prepare(prompt, arrays), prompt);
  const decode = cache.prepare(1, arrays);
  while (cache.lengths[0] < total) forward(decode, 1);

  await results.mapAsync(GPUMapMode.READ);
  return new Float32Array(results.getMappedRange());
}
