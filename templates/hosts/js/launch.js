// ---- Planning a call ----

const BUFFER_TYPES = { read: "read-only-storage", read_write: "storage" };

// Shaders, where commands would need more usages of the caller's buffers, and no open pass.
const WORDS_IN_A_GROUP = 64;
const eachWord = (declarations, value) => `
@group(0) @binding(0) var<uniform> first: u32;
@group(0) @binding(1) var<storage, read_write> words: array<u32>;
${declarations}
@compute @workgroup_size(${WORDS_IN_A_GROUP})
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let i = first + id.y * grid.x * ${WORDS_IN_A_GROUP}u + id.x;
  if (i < arrayLength(&words)) { words[i] = ${value}; }
}`;
const CLEAR = eachWord("", "0u");
const COPY = eachWord("@group(0) @binding(2) var<storage, read> source: array<u32>;", "source[i]");

function describePass(device, module, pass) {
  const entries = pass.bindings.map(({ binding, access }) => ({
    binding,
    visibility: COMPUTE_STAGE,
    buffer: { type: BUFFER_TYPES[access] ?? "uniform" },
  }));
  const layout = device.createBindGroupLayout({ entries });
  const descriptor = {
    label: `attngen ${pass.entry}`,
    layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
    compute: { module, entryPoint: pass.entry },
  };
  return { ...pass, layout, descriptor };
}

const passesOf = ({ passes, slices }) => [...passes, ...(slices?.passes ?? [])];

// The bindings that hold several arrays, each with their names.
function poolsOf(manifest) {
  const bindings = passesOf(manifest).flatMap((pass) => pass.bindings);
  return new Map(bindings.filter((b) => b.arrays?.length > 1).map((b) => [b.name, b.arrays]));
}

async function compileProgram(device, { manifest, source, sliced }) {
  const module = await shaderModule(device, source);
  const clears = manifest.arrays.some((entry) => entry.role === "zeroed_scratch");
  const [clear, copy, ...passes] = await Promise.all([
    clears && utility(device, CLEAR),
    utility(device, COPY),
    ...manifest.passes.map((pass) => describePass(device, module, pass)).map(async (pass) =>
      ({ ...pass, pipeline: await device.createComputePipelineAsync(pass.descriptor) })),
  ]);
  let compiled;
  const slicedProgram = () => (compiled ??= { ...compileSliced(device, sliced), clear, copy });
  return { manifest, passes, pools: poolsOf(manifest), clear, copy, slicedProgram: sliced && slicedProgram };
}

// In the middle of a call, which cannot wait for a promise.
function compileSliced(device, { manifest, source }) {
  const module = device.createShaderModule({ code: source });
  const [passes, slicePasses] = [manifest.passes, manifest.slices.passes].map((list) =>
    list.map((pass) => describePass(device, module, pass)).map((pass) =>
      ({ ...pass, pipeline: device.createComputePipeline(pass.descriptor) })));
  return { manifest, passes, slicePasses, pools: poolsOf(manifest) };
}

function packParams({ bytes, fields }, values) {
  const content = new DataView(new ArrayBuffer(bytes));
  for (const { name, type, offset } of fields) {
    // Strides and bases may wrap, since a kernel's sum of them wraps back into its window.
    content[type === "f32" ? "setFloat32" : "setInt32"](offset, values[name], true);
  }
  return content.buffer;
}

// Writes the first of `views`, from the word in which its array starts.
function* wordSteps(memory, pipeline, ...views) {
  const { bytes, lead = 0 } = views[0];
  const groups = Math.ceil(bytes / 4 / WORDS_IN_A_GROUP);
  if (!groups) return;
  yield {
    pipeline,
    layout: pipeline.getBindGroupLayout(0),
    resources: [
      memory.uniform(Uint32Array.of(lead / 4, 0, 0, 0).buffer),
      ...views.map((view) => memory.binding(view)),
    ],
    grid: [Math.min(groups, 65535), Math.ceil(groups / 65535)],
  };
}

// Adds the scratch arrays to `views`, each as large as any of `slices` needs it.
function* scratchSteps(memory, program, entries, slices, views) {
  for (const entry of entries.filter((each) => !isCallers(each))) {
    const bytes = slices.reduce((most, { values }) => Math.max(most, bytesOf(entry, values)), 0);
    const view = memory.scratch(entry.name, bytes);
    views.set(entry.name, view);
    if (entry.role === "zeroed_scratch") yield* wordSteps(memory, program.clear, view);
  }
}

// Copies arrays that share a binding into one buffer, which joins `views`.
function* poolSteps(memory, program, values, views) {
  for (const [name, members] of program.pools) {
    const parts = members.map((member) => views.get(member));
    const room = parts.map((part) => roundUp(part.bytes, memory.alignment));
    const pool = memory.scratch(name, sum(room));
    views.set(name, pool);
    for (const [index, part] of parts.entries()) {
      const offset = sum(room.slice(0, index));
      values[`${part.name}_start`] = offset / 4;
      yield* wordSteps(memory, program.copy, { ...pool, offset, bytes: part.bytes }, part);
    }
  }
}

const boundView = ({ name, arrays }, views) => views.get(arrays.length > 1 ? name : arrays[0]);

function* passSteps(memory, program, passes, values, views) {
  let params;
  for (const pass of passes) {
    const grid = evaluateAll(pass.grid, values);
    if (grid.includes(0)) continue;
    const resources = [];
    for (const binding of pass.bindings) {
      resources[binding.binding] = binding.arrays
        ? memory.binding(boundView(binding, views))
        : (params ??= memory.uniform(packParams(program.manifest.params, values)));
    }
    yield { pipeline: pass.pipeline, layout: pass.layout, resources, grid };
  }
}

function sliceSteps(memory, program, { values, windows, redirects }, whole) {
  const views = new Map([...whole, ...windows]);
  const redirected = new Map([...views, ...redirects.map(({ array, to }) => [array, whole.get(to)])]);
  return [
    ...passSteps(memory, program, program.passes, values, redirected),
    ...passSteps(memory, program, program.slicePasses, values, views),
  ];
}

function readCall(memory, manifest, arrays, sizes) {
  const values = readSizes(manifest, sizes);
  Object.assign(values, { max_binding_bytes: memory.largest, max_work: memory.mostWork });
  const views = readArrays(memory, manifest, arrays, values);
  derive(manifest, values);
  return { values, views };
}

function* wholeSteps(memory, program, values, views) {
  yield [
    ...scratchSteps(memory, program, program.manifest.arrays, [{ values }], views),
    ...passSteps(memory, program, program.passes, values, views),
  ];
}

function* slicedSteps(memory, program, values, views) {
  const { manifest } = program;
  const slices = slicesOf(manifest, values, views);
  const entries = [...manifest.arrays, ...manifest.slices.arrays];
  const clears = [...scratchSteps(memory, program, entries, slices, views)];
  for (const slice of slices) yield [...clears.splice(0), ...sliceSteps(memory, program, slice, views)];
}

// All that does not depend on which buffers a call has: the views that they must hold, and the
// steps, in one list for each slice.
function planOf(memory, programs, arrays, sizes) {
  const given = readSizes(programs[0].manifest, sizes);
  let program =
    programs.find(({ manifest }) => evaluate(manifest.suits ?? 0, given)) ?? programs.at(-1);
  let { values, views } = readCall(memory, program.manifest, arrays, sizes);
  const callers = [...views.values()];
  if (!callers.some((view) => view.isWritten && view.bytes)) return { views: callers, slices: [] };
  const isSliced = program.slicedProgram && needsSlices(program.manifest, values, views);
  if (isSliced) {
    program = program.slicedProgram();
    ({ values, views } = readCall(memory, program.manifest, arrays, sizes));
  }
  const pools = [...poolSteps(memory, program, values, views)];
  const { before, after } = stagingSteps(memory, program, views);
  const slices = [...(isSliced ? slicedSteps : wholeSteps)(memory, program, values, views)];
  slices[0].unshift(...pools, ...before);
  slices.at(-1).push(...after);
  return { views: callers, slices };
}
