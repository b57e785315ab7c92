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
let [submissions, largestBound, slicedShaders] = [0, 0, 0];
const { queue, queue: { submit }, createBindGroup, createShaderModule } = device;
Object.defineProperty(device, "queue", { value: { submit: (x) => (submissions++, submit.call(queue, x)) } });
Object.defineProperty(device, "createBindGroup", { value(descriptor) {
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

function upload({ file, usage, ...view }, isWritten) {
  const [content, offset] = [readFileSync(file), view.offset ?? 0];
  const buffer = device.createBuffer({
    size: 4 * Math.ceil((offset + content.length) / 4),
    usage: usage ?? STORAGE | (isWritten ? COPY_SRC : 0),
    mappedAtCreation: true,
  });
  new Uint8Array(buffer.getMappedRange()).set(content, offset);
  buffer.unmap();
  return { buffer, ...view };
}

async function download({ buffer, offset = 0 }, file) {
  const copy = device.createBuffer({ size: buffer.size, usage: MAP_READ | COPY_DST });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(globals.GPUMapMode.READ);
  writeFileSync(file, new Uint8Array(copy.getMappedRange().slice(offset)));
}

const described = (error) => `${error.name}: ${error.message}`;
const kernel = await load(device, order.options).catch((error) => finish({ error: described(error) }));
device.pushErrorScope("validation");
const encoder = device.createCommandEncoder();
const pass = order.inPass ? encoder.beginComputePass() : null;
const [refusals, results] = [[], []];
for (const { arrays, sizes, written } of order.calls) {
  const views = {};
  for (const [name, array] of Object.entries(arrays)) {
    views[name] = array.same_as ? views[array.same_as] : upload(array, written.includes(name));
  }
  const bare = Object.entries(views).map(([name, view]) =>
    [name, Object.keys(view).length > 1 ? view : view.buffer]);
  try {
    if (order.submits) kernel.submit(Object.fromEntries(bare), sizes);
    else kernel.encode(pass ?? encoder, Object.fromEntries(bare), sizes);
    refusals.push(null);
    results.push(...written.map((name) => [views[name], arrays[name].file]));
  } catch (error) {
    refusals.push(described(error));
  }
}
pass?.end();
device.queue.submit([encoder.finish()]);
for (const [view, file] of results) await download(view, file);
kernel.destroy();
const error = (await device.popErrorScope())?.message;
finish({ arch: kernel.arch, passedOver: kernel.passedOver, refusals, submissions, largestBound, slicedShaders, error });
