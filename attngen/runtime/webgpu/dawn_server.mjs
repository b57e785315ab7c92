// Serves one Dawn device to dawn_link.py. Each message, both ways, is two 32-bit lengths, that much
// JSON and that many bytes. Objects travel as {$: number}, and {$: 0} stands for the bytes.
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const DEVICE = 1, QUEUE = 2;
const MAP_READ = 1, COPY_DST = 8;
const objects = new Map();
let gpu, device, failure;

function send(reply, bytes = Buffer.alloc(0)) {
  const text = Buffer.from(JSON.stringify(reply));
  process.stdout.write(Buffer.concat([Buffer.from(Uint32Array.of(text.length, bytes.length).buffer), text]));
  if (bytes.length) process.stdout.write(bytes);
}

async function open() {
  let entry;
  try {
    entry = createRequire(join(process.cwd(), "any.js")).resolve("webgpu");
  } catch {
    throw new Error("node finds no package `webgpu`, in this folder's node_modules or on NODE_PATH");
  }
  const { create } = await import(pathToFileURL(entry));
  gpu = create([
    "enable-dawn-features=allow_unsafe_apis,vulkan_enable_f16_on_nvidia",
    "disable-dawn-features=timestamp_quantization",
  ]);
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("Dawn finds no adapter");
  const limits = {};
  for (const name in adapter.limits) {
    if (typeof adapter.limits[name] === "number") limits[name] = adapter.limits[name];
  }
  const wanted = ["shader-f16", "subgroups", "timestamp-query", "chromium-experimental-subgroup-matrix"];
  const features = wanted.filter((name) => adapter.features.has(name));
  const { info } = adapter;
  const matrices = [...(info.subgroupMatrixConfigs ?? [])];
  device = await adapter.requestDevice({ requiredFeatures: features, requiredLimits: limits });
  device.lost.then(({ message }) => { failure = `the device was lost: ${message}`; });
  objects.set(DEVICE, device).set(QUEUE, device.queue);
  return {
    features,
    limits,
    name: info.device,
    vendor: info.vendor,
    architecture: info.architecture,
    description: info.description,
    isFallback: info.isFallbackAdapter,
    lanes: [info.subgroupMinSize, info.subgroupMaxSize],
    matrices: matrices.map((m) => [m.componentType, m.resultComponentType, m.M, m.N, m.K]),
  };
}

async function read(source, offset, size) {
  const staging = device.createBuffer({ size, usage: MAP_READ | COPY_DST });
  try {
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(source, offset, staging, 0, size);
    device.queue.submit([encoder.finish()]);
    await staging.mapAsync(MAP_READ);
    return Buffer.from(new Uint8Array(staging.getMappedRange()));
  } finally {
    staging.destroy();
  }
}

async function perform({ object, method, args, result, dropped }, bytes) {
  for (const number of dropped) {
    objects.get(number)?.destroy?.();
    objects.delete(number);
  }
  const revived = JSON.parse(args, (_, x) => (x?.$ === undefined ? x : x.$ ? objects.get(x.$) : bytes));
  const subject = objects.get(object);
  if (method === "readBuffer") return read(...revived);
  if (method === "writeMapped") return new Uint8Array(subject.getMappedRange()).set(bytes);
  const value = subject[method](...revived);
  if (result) objects.set(result, value);
}

// A call that awaits no reply leaves its errors to the next one that does.
let error;
const SCOPES = ["out-of-memory", "validation", "internal"];
const watch = () => SCOPES.forEach((scope) => device.pushErrorScope(scope));

async function serve(call, bytes) {
  const content = await perform(call, bytes).catch((thrown) => { error ??= String(thrown); });
  if (!call.awaits) return;
  for (const popped of await Promise.allSettled(SCOPES.map(() => device.popErrorScope()))) {
    error = popped.value?.message ?? error;
  }
  send({ error: failure ?? error }, content);
  error = undefined;
  watch();
}

const input = process.stdin[Symbol.asyncIterator]();
let rest = Buffer.alloc(0);

async function take(size) {
  const bytes = Buffer.allocUnsafeSlow(size);
  for (let filled = 0; filled < size; ) {
    // Python has gone. Dawn would keep the event loop alive.
    if (!rest.length && !(rest = (await input.next()).value)) process.exit(0);
    const copied = rest.copy(bytes, filled);
    filled += copied;
    rest = rest.subarray(copied);
  }
  return bytes;
}

// Ctrl-C is Python's to handle.
process.on("SIGINT", () => {});
send(await open().catch((thrown) => ({ error: thrown.message })));
if (device) watch();
for (;;) {
  const [textSize, byteCount] = new Uint32Array((await take(8)).buffer);
  await serve(JSON.parse(await take(textSize)), await take(byteCount));
}
