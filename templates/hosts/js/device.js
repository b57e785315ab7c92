// ---- What a device offers ----

// WebGPU's flags, since not every runtime makes them global.
const USAGE = { MAP_READ: 1, COPY_SRC: 4, COPY_DST: 8, UNIFORM: 64, STORAGE: 128 };
const COMPUTE_STAGE = 4;

const SUBGROUP_MATRIX = "chromium-experimental-subgroup-matrix";
const LIMITS = [
  "maxComputeWorkgroupStorageSize",
  "maxComputeInvocationsPerWorkgroup",
  "maxComputeWorkgroupSizeX",
  "maxStorageBuffersPerShaderStage",
  "maxStorageBufferBindingSize",
  "maxBufferSize",
];

const LOOP_ROUNDS = 100000;
const COUNTING = `
@group(0) @binding(0) var<storage, read_write> cells: array<u32>;

@compute @workgroup_size(1)
fn main() {
  var state = 0u;
  var count = 0u;
  for (; count < cells[0]; count++) { state = state * 1664525u + 1013904223u; }
  cells[1] = count;
  cells[2] = state;
}`;

const LANE_WIDTH = `
enable subgroups;
@group(0) @binding(0) var<storage, read_write> widths: array<u32>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
  var width = 1u;
  for (var distance = 1u; distance < size; distance *= 2u) {
    let partner = subgroupShuffleXor(thread, distance);
    if (width == distance && partner == (thread ^ distance)) { width *= 2u; }
  }
  widths[thread] = width;
}`;

const BEFORE_AMPERE = ["fermi", "kepler", "maxwell", "pascal", "turing"];

// The operations of one slice, which a watchdog ends after 2 s: 0.7 s at 0.2 TFLOP/s. Speed is
// assumed, never measured, since where slices are cut decides how results round.
function mostWork({ adapterInfo: info }) {
  return info?.vendor === "nvidia" && !BEFORE_AMPERE.includes(info.architecture) ? 2 ** 39 : 2 ** 37;
}

function descriptorFor(adapter, features) {
  demand(adapter?.features, () => `Pass a GPUAdapter; found ${shown(adapter)}.`);
  return {
    requiredFeatures: [...new Set(features)].filter((name) => adapter.features.has(name)),
    requiredLimits: Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]])),
  };
}

function filledBuffer(device, usage, content) {
  const buffer = device.createBuffer({ size: content.byteLength, usage, mappedAtCreation: true });
  new Uint8Array(buffer.getMappedRange()).set(new Uint8Array(content));
  buffer.unmap();
  return buffer;
}

async function readBack(device, buffer) {
  const copy = device.createBuffer({ size: buffer.size, usage: USAGE.MAP_READ | USAGE.COPY_DST });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(USAGE.MAP_READ);
  const content = copy.getMappedRange().slice(0);
  copy.destroy();
  return content;
}

async function shaderModule(device, code) {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code });
  const error = await device.popErrorScope();
  demand(!error, () => `A shader did not compile: ${error.message}`, "DeviceError");
  return module;
}

async function utility(device, code) {
  const compute = { module: await shaderModule(device, code), entryPoint: "main" };
  return device.createComputePipelineAsync({ layout: "auto", compute });
}

// A step's `resources` are by binding number. One with a `slot` has that one of `buffers`.
function dispatchOf(device, { pipeline, layout, resources, grid: [x, y = 1, z = 1] }, buffers) {
  const entries = [];
  resources.forEach(({ slot, buffer = buffers[slot], offset, size }, binding) =>
    entries.push({ binding, resource: { buffer, offset, size } }));
  return { pipeline, group: device.createBindGroup({ layout, entries }), x, y, z };
}

const OWN_PASS = { label: "attngen" };

// Runs for every layer of every token, so it makes no object.
function recordDispatches(encoder, dispatches) {
  const pass = encoder?.beginComputePass?.(OWN_PASS) ?? encoder;
  if (!pass?.dispatchWorkgroups) {
    throw failure("InputError",
      `Pass a GPUCommandEncoder or a GPUComputePassEncoder first; found ${shown(encoder)}.`);
  }
  for (let i = 0; i < dispatches.length; i++) {
    const { pipeline, group, x, y, z } = dispatches[i];
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    pass.dispatchWorkgroups(x, y, z);
  }
  if (pass !== encoder) pass.end();
}

function submitDispatches(device, dispatches) {
  const encoder = device.createCommandEncoder();
  recordDispatches(encoder, dispatches);
  device.queue.submit([encoder.finish()]);
}

async function runProbe(device, code, words) {
  const pipeline = await utility(device, code);
  const buffer = filledBuffer(device, USAGE.STORAGE | USAGE.COPY_SRC, words.buffer);
  const step = { pipeline, layout: pipeline.getBindGroupLayout(0), resources: [{ buffer }], grid: [1] };
  submitDispatches(device, [dispatchOf(device, step)]);
  const found = new Uint32Array(await readBack(device, buffer));
  buffer.destroy();
  return found;
}

// A driver may pick another width for each shader, so only the adapter's own minimum is a promise.
// The probe adds what WebGPU leaves open: that a subgroup's invocations are consecutive.
async function subgroupWidth(device) {
  if (!device.features.has("subgroups")) return { lanes: 0, lanesAreExact: false };
  const { subgroupMinSize: least, subgroupMaxSize: most } = device.adapterInfo ?? {};
  // A runtime that lists the feature and rejects its syntax has no subgroups to offer.
  const widths = await runProbe(device, LANE_WIDTH, new Uint32Array(128)).catch(() => [0]);
  const lanes = Math.min(...widths, least || 4);
  return { lanes, lanesAreExact: lanes === most };
}

async function survey(device, info) {
  // Old releases of Mesa's llvmpipe end every loop after 65,535 rounds, without a word.
  const [, rounds] = await runProbe(device, COUNTING, Uint32Array.of(LOOP_ROUNDS, 0, 0));
  demand(rounds === LOOP_ROUNDS, () =>
    `This device counted to ${rounds} of ${LOOP_ROUNDS}, so its results cannot be trusted.`,
    "DeviceError");
  const { limits } = device;
  const configs = [...(info?.subgroupMatrixConfigs ?? [])];
  const matrixSizes = (type) => configs
    .filter((c) => c.componentType === type && c.resultComponentType === "f32")
    .filter((c) => c.M === c.N && c.N === c.K)
    .map((c) => c.M);
  return {
    features: device.features,
    sharedBytes: limits.maxComputeWorkgroupStorageSize,
    threads: Math.min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
    storageBuffers: limits.maxStorageBuffersPerShaderStage,
    matrixSizes,
    // Dawn lists them on the adapter alone. It still refuses a pipeline whose size it lacks.
    listsMatrices: configs.length > 0,
    ...(await subgroupWidth(device)),
  };
}

const surveys = new WeakMap();

function offerOf(device, info = device.adapterInfo) {
  if (!surveys.has(device)) surveys.set(device, survey(device, info));
  return surveys.get(device);
}

// What a program needs and the device lacks, in words.
function shortfalls({ manifest, sliced }, offer) {
  const { requires } = manifest;
  const passes = [manifest, sliced?.manifest ?? manifest].flatMap(passesOf);
  const features = requires.features.filter((name) => !offer.features.has(name));
  if (features.length) return features.map((name) => `the feature ${name}`);
  const { shared_bytes: shared, subgroup_size: lanes, matrix_size: matrix } = requires;
  const threads = Math.max(...passes.map((pass) => product(pass.block)));
  const buffers = Math.max(...passes.map((pass) => pass.bindings.filter((b) => b.arrays).length));
  return [
    shared > offer.sharedBytes && `${shared} bytes of workgroup memory`,
    threads > offer.threads && `${threads} invocations in a workgroup`,
    buffers > offer.storageBuffers && `${buffers} storage buffers`,
    matrix
      ? !(offer.lanesAreExact && offer.lanes === lanes) && `subgroups of exactly ${lanes}`
      : lanes > offer.lanes && `subgroups of ${lanes}`,
    matrix && offer.listsMatrices && !offer.matrixSizes(requires.matrix_type ?? "f16").includes(matrix) &&
      `subgroup matrices of size ${matrix}${requires.matrix_type ? ` in ${requires.matrix_type}` : ""}`,
  ].filter(Boolean);
}
