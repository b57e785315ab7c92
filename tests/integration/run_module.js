// Runs an emitted module under Dawn, as the JSON on stdin says, and prints what happened.
// Every call goes into one encoder, and written arrays replace the files that they came from.
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { create, globals } from "webgpu";

const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = globals.GPUBufferUsage;
const order = JSON.parse(readFileSync(0, "utf8"));
const { deviceDescriptor, load } = await import(pathToFileURL(order.module));
const gpu = create(["enable-dawn-features=allow_unsafe_apis,vulkan_enable_f16_on_nvidia"]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice({
  ...(order.plain ? {} : deviceDescriptor(adapter)),
  ...order.descriptor,
});
if (order.adapterInfo) Object.defineProperty(device, "adapterInfo", { value: order.adapterInfo });
if (order.largestBinding) {
  // WebGPU grants no limit below its default, so the module is only told of one.
  const limits = { maxStorageBufferBindingSize: order.largestBinding };
  for (const name in device.limits) limits[name] ??= device.limits[name];
  Object.defineProperty(device, "limits", { value: limits });
}
let [submissions, largestBound, slicedShaders, bindGroups] = [0, 0, 0, 0];
const { queue, queue: { submit }, createBindGroup, createShaderModule } = device;
Object.defineProperty(device, "queue", { value: { submit: (x) => (submissions++, submit.call(queue, x)) } });
Object.defineProperty(device, "createBindGroup", { value(descriptor) {
  bindGroups++;
  largestBound = Math.max(largestBound, ...descriptor.entries.map(({ resource }) => resource.size ?? 0));
  return createBindGroup.call(device, descriptor);
} });
Object.defineProperty(device, "createShaderModule", { value(descriptor) {
  slicedShaders += descriptor.code.includes("fn join_slices");
  return createShaderModule.call(device, descriptor);
} });

function finish(report) {
  writeFileSync(1, JSON.stringify(report));
  // Dawn keeps the event loop alive for as long as `gpu` exists.
  process.exit(gpu ? 0 : 1);
}

// Arrays with one `home` share a buffer. Its other bytes are NaN in every float type.
function upload(arrays, written) {
  const [views, homes] = [{}, new Map()];
  for (const [name, { file, usage, home = name, ...view }] of Object.entries(arrays)) {
    const part = { name, file, usage, view, content: readFileSync(file), offset: view.offset ?? 0 };
    homes.set(home, [...(homes.get(home) ?? []), part]);
  }
  const results = [...homes.values()].map((parts) => {
    const size = 4 * Math.ceil(Math.max(...parts.map((x) => x.offset + x.content.length)) / 4);
    const before = new Uint8Array(size).fill(255);
    for (const { content, offset } of parts) before.set(content, offset);
    const outputs = parts.filter(({ name }) => written.includes(name));
    const usage = parts[0].usage ?? STORAGE | (outputs.length ? COPY_SRC : 0);
    const buffer = device.createBuffer({ size, usage, mappedAtCreation: true });
    new Uint8Array(buffer.getMappedRange()).set(before);
    buffer.unmap();
    for (const { name, view } of parts) views[name] = Object.keys(view).length ? { buffer, ...view } : buffer;
    return { buffer, before, outputs };
  });
  return { views, results: results.filter(({ outputs }) => outputs.length) };
}

// Returns how many bytes changed outside the outputs.
async function download({ buffer, before, outputs }) {
  const copy = device.createBuffer({ size: buffer.size, usage: MAP_READ | COPY_DST });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(globals.GPUMapMode.READ);
  const after = new Uint8Array(copy.getMappedRange());
  for (const { file, offset, content } of outputs) {
    const result = after.slice(offset, offset + content.length);
    writeFileSync(file, result);
    before.set(result, offset);
  }
  return after.filter((byte, i) => byte !== before[i]).length;
}

const described = (error) => `${error.name}: ${error.message}`;
const kernel = await load(device, order.options).catch((error) => finish({ error: described(error) }));
device.pushErrorScope("validation");
const encoder = device.createCommandEncoder();
const pass = order.inPass ? encoder.beginComputePass() : null;
const [refusals, results] = [[], []];
const calls = order.calls.map(({ arrays, sizes, written }) => ({ sizes, ...upload(arrays, written) }));
// All are prepared before any is recorded.
if (order.prepares) calls.forEach((call) => (call.prepared = kernel.prepare(call.views, call.sizes)));
const groupsBefore = bindGroups;
for (const call of calls) {
  try {
    if (order.prepares) call.prepared.encode(pass ?? encoder);
    else if (order.submits) kernel.submit(call.views, call.sizes);
    else kernel.encode(pass ?? encoder, call.views, call.sizes);
    refusals.push(null);
    results.push(...call.results);
  } catch (error) {
    refusals.push(described(error));
  }
}
pass?.end();
device.queue.submit([encoder.finish()]);
let strayBytes = 0;
for (const result of results) strayBytes += await download(result);
kernel.destroy();
const afterDestroy = await (async () => calls[0]?.prepared?.submit())().catch(described);
const error = (await device.popErrorScope())?.message;
finish({
  arch: kernel.arch, passedOver: kernel.passedOver, refusals, submissions, largestBound, slicedShaders,
  bindGroups: bindGroups - groupsBefore, strayBytes, afterDestroy, error,
});
