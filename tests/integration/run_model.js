// Drives a model's module under Dawn, as the JSON on stdin says, and prints what each action gave.
// Every array lies in one buffer, which starts as the file `arena` and replaces it at the end.
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { create, globals } from "webgpu";

const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = globals.GPUBufferUsage;
const order = JSON.parse(readFileSync(0, "utf8"));
const { deviceDescriptor, layers, load } = await import(pathToFileURL(order.module));
const gpu = create([]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice(deviceDescriptor(adapter));
const model = await load(device);
device.pushErrorScope("validation");

const content = readFileSync(order.arena);
const buffer = device.createBuffer({ size: content.length, usage: STORAGE | COPY_SRC | COPY_DST });
device.queue.writeBuffer(buffer, 0, content);
const views = (offsets) =>
  Object.fromEntries(Object.entries(offsets).map(([name, offset]) => [name, { buffer, offset }]));

const encoder = device.createCommandEncoder();
const pass = encoder.beginComputePass();
let cache;
const ACTIONS = {
  create: (options) => (cache = model.createCache(options)),
  truncate: (lengths) => cache.truncate(lengths),
  destroy: () => cache.destroy(),
  step({ tokens, offsets, only = layers.keys() }) {
    const step = cache.prepare(tokens, offsets.map(views));
    for (const layer of only) step.encode(pass, layer);
  },
};
const outcomes = order.actions.map(([name, argument]) => {
  try {
    ACTIONS[name](argument);
    return cache.lengths;
  } catch (error) {
    return `${error.name}: ${error.message}`;
  }
});
pass.end();

const copy = device.createBuffer({ size: buffer.size, usage: MAP_READ | COPY_DST });
encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
device.queue.submit([encoder.finish()]);
await copy.mapAsync(globals.GPUMapMode.READ);
writeFileSync(order.arena, new Uint8Array(copy.getMappedRange()));
model.destroy();
const error = (await device.popErrorScope())?.message;
writeFileSync(1, JSON.stringify({ outcomes, layers, kinds: model.kinds, bytes: cache.bytes, error }));
// Dawn keeps the event loop alive for as long as `gpu` exists.
process.exit(gpu ? 0 : 1);
