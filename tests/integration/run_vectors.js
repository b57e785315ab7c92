// Makes the calls on stdin with an emitted module, on a device that only takes notes, and prints
// what each gave in the form of the test vectors.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { module, names, calls, largestBinding } = JSON.parse(readFileSync(0, "utf8"));
const { load } = await import(pathToFileURL(module));
const same = (value) => value;
const nothing = () => {};

function createBuffer({ size, label }) {
  const content = new ArrayBuffer(label ? 0 : size);
  return { size, label, content, getMappedRange: () => content, unmap: nothing, destroy: nothing,
    // What the probe of the device's loops expects to read back.
    mapAsync: async () => new Uint32Array(content).fill(100000) };
}

const createComputePipeline = ({ compute }) => ({ ...compute, getBindGroupLayout: nothing });
const idlePass = { setPipeline: nothing, setBindGroup: nothing, dispatchWorkgroups: nothing, end: nothing };
const device = {
  features: new Set(),
  limits: {
    maxStorageBufferBindingSize: largestBinding,
    maxBufferSize: largestBinding,
    minStorageBufferOffsetAlignment: 256,
  },
  queue: { submit: nothing },
  createCommandEncoder: () => ({ beginComputePass: () => idlePass, copyBufferToBuffer: nothing, finish: nothing }),
  createComputePipelineAsync: async (descriptor) => createComputePipeline(descriptor),
  createComputePipeline,
  createBuffer,
  createShaderModule: same,
  createBindGroupLayout: same,
  createPipelineLayout: same,
  createBindGroup: same,
  pushErrorScope: nothing,
  popErrorScope: nothing,
};

function outcome(kernel, { sizes, arrays }) {
  const found = { shaders: [], scratch: {}, launches: [] };
  let pipeline, entries;
  const pass = {
    setPipeline: (chosen) => (pipeline = chosen),
    setBindGroup: (_, group) => ({ entries } = group),
    dispatchWorkgroups(...grid) {
      if (pipeline.entryPoint === "main") return;
      const params = Buffer.from(entries[0].resource.buffer.content).toString("hex");
      found.launches.push({ entry: pipeline.entryPoint, grid, params });
      found.shaders.push(pipeline.module.code);
      for (const { resource: { buffer, size } } of entries) {
        if (buffer.label && size) found.scratch[buffer.label.replace("attngen ", "")] = size;
      }
    },
  };
  const views = names.map((name) => [name, { buffer: { usage: 128, size: 2 ** 50 }, ...arrays[name] }]);
  try {
    kernel.encode(pass, Object.fromEntries(views), sizes);
  } catch (error) {
    found.refusal = error.message;
  }
  return found;
}

const kernel = await load(device);
console.log(JSON.stringify(calls.map((call) => outcome(kernel, call))));
