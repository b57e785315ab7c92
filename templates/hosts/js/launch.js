// ---- Recording a call ----

const BUFFER_TYPES = { read: "read-only-storage", read_write: "storage" };
const MOST_UNIFORMS = 256;

// Shaders, where commands would need more usages of the caller's buffers, and no open pass.
const WORDS_IN_A_GROUP = 64;
const eachWord = (declarations, value) => `
@group(0) @binding(0) var<storage, read_write> words: array<u32>;
${declarations}
@compute @workgroup_size(${WORDS_IN_A_GROUP})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let i = id.y * grid.x * ${WORDS_IN_A_GROUP}u + id.x;
  if (i < arrayLength(&words)) { words[i] = ${value}; }
}`;
const CLEAR = eachWord("", "0u");
const COPY = eachWord("@group(0) @binding(1) var<storage, read> source: array<u32>;", "source[i]");

// The buffers that a kernel owns. One that is replaced is dropped and never destroyed, since an
// encoder that has not been submitted yet may still use it.
class Memory {
  #scratch = new Map();
  #uniforms = new Map();

  constructor(device) {
    this.device = device;
    const { maxStorageBufferBindingSize, maxBufferSize } = device.limits;
    this.largest = 4 * Math.floor(Math.min(maxStorageBufferBindingSize, maxBufferSize) / 4);
  }

  // Calls run in order, so they share scratch. WebGPU clears a new buffer.
  scratch(name, bytes) {
    demand(bytes <= this.device.limits.maxBufferSize, () =>
      `These sizes need ${bytes} bytes of scratch for ${name}, which is over the device's ` +
      "maxBufferSize. Split the call, or raise that limit.", "UnsupportedError");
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
    // Offsets in a kernel have 31 bits.
    const most = Math.min(this.largest, LARGEST_INT * (ITEM_BYTES[view.dtype] ?? 1));
    demand(view.bytes <= most, () =>
      `${view.name} spans ${view.bytes} bytes, and this device binds ${most}. Split the call, or ` +
      "raise maxStorageBufferBindingSize.", "UnsupportedError");
    return { buffer: view.buffer, offset: view.offset, size: view.bytes };
  }

  destroy() {
    for (const held of [this.#scratch, this.#uniforms]) {
      held.forEach((buffer) => buffer.destroy());
      held.clear();
    }
  }
}

function packParams({ bytes, fields }, values) {
  const content = new DataView(new ArrayBuffer(bytes));
  for (const { name, type, offset } of fields) {
    if (type === "f32") {
      content.setFloat32(offset, values[name], true);
    } else {
      demand(Math.abs(values[name]) <= LARGEST_INT, () =>
        `${name} is ${values[name]}, and must fit in 31 bits. Split the call.`, "UnsupportedError");
      content.setInt32(offset, values[name], true);
    }
  }
  return content.buffer;
}

async function compilePass(device, module, pass) {
  // An automatic layout would drop the bindings that a pass happens not to read.
  const entries = pass.bindings.map(({ binding, access }) => ({
    binding,
    visibility: COMPUTE_STAGE,
    buffer: { type: BUFFER_TYPES[access] ?? "uniform" },
  }));
  const layout = device.createBindGroupLayout({ entries });
  const pipeline = await device.createComputePipelineAsync({
    label: `attngen ${pass.entry}`,
    layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
    compute: { module, entryPoint: pass.entry },
  });
  return { ...pass, pipeline, layout };
}

async function compileProgram(device, { when, manifest, source }) {
  const module = await shaderModule(device, source);
  const bindings = manifest.passes.flatMap((pass) => pass.bindings);
  const pools = new Map(bindings.filter((b) => b.arrays?.length > 1).map((b) => [b.name, b.arrays]));
  const clears = manifest.arrays.some((entry) => entry.role === "zeroed_scratch");
  const [clear, copy, ...passes] = await Promise.all([
    clears && utility(device, CLEAR),
    pools.size && utility(device, COPY),
    ...manifest.passes.map((pass) => compilePass(device, module, pass)),
  ]);
  return { when, manifest, passes, pools, clear, copy };
}

function wordStep(memory, pipeline, ...views) {
  const groups = Math.ceil(views[0].bytes / 4 / WORDS_IN_A_GROUP);
  return {
    pipeline,
    layout: pipeline.getBindGroupLayout(0),
    resources: views.map((view) => memory.binding(view)),
    grid: [Math.min(groups, 65535), Math.ceil(groups / 65535)],
  };
}

// Adds the scratch arrays to `views`.
function* scratchSteps(memory, program, values, views) {
  for (const { name, role, dtype, shape } of program.manifest.arrays.filter((e) => !isCallers(e))) {
    const bytes = roundUp(product(evaluateAll(shape, values)) * ITEM_BYTES[dtype], 4);
    views.set(name, { ...memory.scratch(name, bytes), dtype });
    if (role === "zeroed_scratch") yield wordStep(memory, program.clear, views.get(name));
  }
}

// Copies arrays that share a binding into one buffer, which joins `views`.
function* poolSteps(memory, program, values, views) {
  const alignment = memory.device.limits.minStorageBufferOffsetAlignment;
  for (const [name, members] of program.pools) {
    const parts = members.map((member) => views.get(member));
    const room = parts.map((part) => roundUp(part.bytes, alignment));
    const pool = memory.scratch(name, sum(room));
    views.set(name, pool);
    for (const [index, part] of parts.entries()) {
      const offset = sum(room.slice(0, index));
      values[`${part.name}_start`] = offset / 4;
      yield wordStep(memory, program.copy, { ...pool, offset, bytes: part.bytes }, part);
    }
  }
}

function* passSteps(memory, program, pass, values, views) {
  const grid = evaluateAll(pass.grid, values);
  if (grid.includes(0)) return;
  const resources = [];
  for (const { kind, binding, name, arrays } of pass.bindings) {
    resources[binding] = kind === "params"
      ? memory.uniform(packParams(program.manifest.params, values))
      : memory.binding(views.get(arrays.length > 1 ? name : arrays[0]));
  }
  yield { pipeline: pass.pipeline, layout: pass.layout, resources, grid };
}

// Every dispatch of a call. Nothing is recorded before all its checks have passed.
function stepsOf(memory, programs, arrays, sizes) {
  const values = readSizes(programs[0].manifest, sizes);
  const program = programs.find(({ when }) => evaluate(when, values));
  const views = readArrays(memory.device, program.manifest, arrays, values);
  derive(program.manifest, values);
  if ([...views.values()].some((view) => view.isWritten && !view.bytes)) return [];
  return [
    ...scratchSteps(memory, program, values, views),
    ...poolSteps(memory, program, values, views),
    ...program.passes.flatMap((pass) => [...passSteps(memory, program, pass, values, views)]),
  ].filter((step) => !step.grid.includes(0));
}

class Kernel {
  #memory;
  #programs;

  constructor(device, programs) {
    this.#memory = new Memory(device);
    this.#programs = programs;
  }

  encode(encoder, arrays, sizes) {
    demand(encoder?.beginComputePass || encoder?.dispatchWorkgroups, () =>
      `Pass a GPUCommandEncoder or a GPUComputePassEncoder first; found ${shown(encoder)}.`);
    const steps = stepsOf(this.#memory, this.#programs, arrays, sizes);
    const pass = encoder.beginComputePass?.({ label: "attngen" }) ?? encoder;
    for (const step of steps) dispatch(this.#memory.device, pass, step);
    if (pass !== encoder) pass.end();
  }

  destroy() {
    this.#memory.destroy();
  }
}

async function loadPrograms(device, programs) {
  const offer = await offerOf(device);
  const lacks = [...new Set(programs.flatMap(({ manifest }) => shortfalls(manifest, offer)))];
  demand(!lacks.length, () => `needs ${lacks.join(" and ")}`, "UnsupportedError");
  return new Kernel(device, await Promise.all(programs.map((p) => compileProgram(device, p))));
}

// Those that were tuned on this kind of device go first.
function inOrderFor(device, bundles) {
  const { vendor, architecture } = device.adapterInfo ?? {};
  const isHome = ({ home }) => home && home.vendor === vendor && home.architecture === architecture;
  return [...bundles.filter(isHome), ...bundles.filter((bundle) => !isHome(bundle))];
}

async function loadBest(device, bundles) {
  const passedOver = [];
  for (const { arch, programs } of inOrderFor(device, bundles)) {
    try {
      return Object.assign(await loadPrograms(device, programs), { arch, passedOver });
    } catch (error) {
      passedOver.push({ arch, reason: error.message });
    }
  }
  const reasons = passedOver.map(({ arch, reason }) => `\n  ${arch}: ${reason}`).join("");
  throw failure("UnsupportedError",
    `No bundled kernel runs on this device. Request it with deviceDescriptor(adapter).${reasons}`);
}
