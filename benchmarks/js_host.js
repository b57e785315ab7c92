// The host time of one token of SmolLM2: an append and attention's two passes in each of 30 layers.
// It runs under node and in a browser, beside the modules that js_host.py writes.
import * as appendModule from "./append.js";
import * as attentionModule from "./attention.js";
import * as modelModule from "./model.js";

const [LAYERS, HEADS, KV_HEADS, HEAD_DIM, CAPACITY] = [30, 9, 3, 64, 2048];
const [ROUNDS, WARM_ROUNDS, TOKENS] = [31, 10, 40];
const STORAGE = 128;

// Each is a pair of functions that record a token: attngen's, and the hand-written one.
async function casesOn(device) {
  const buffer = (floats) => device.createBuffer({ size: 4 * floats, usage: STORAGE });
  const [q, out, k_new, v_new] = [HEADS, HEADS, KV_HEADS, KV_HEADS].map((n) => buffer(n * HEAD_DIM));
  const kv_lens = buffer(1);
  const arrays = Array.from({ length: LAYERS }, () => {
    const [k, v] = [0, 1].map(() => buffer(CAPACITY * KV_HEADS * HEAD_DIM));
    return [{ k_cache: k, v_cache: v, k_new, v_new, kv_lens }, { q, k, v, out, kv_lens }];
  });
  const [append, attention] = [await appendModule.load(device), await attentionModule.load(device)];
  const cache = (await modelModule.load(device)).createCache({ capacity: CAPACITY });
  const sizes = (heads, kv_len) => ({ batch: 1, heads, q_len: 1, kv_len });

  const descriptors = new Map();
  const { createBindGroup } = device;
  Object.defineProperty(device, "createBindGroup", { configurable: true, value(descriptor) {
    const group = createBindGroup.call(device, descriptor);
    descriptors.set(group, descriptor);
    return group;
  } });
  const calls = arrays.flatMap(([written, read]) =>
    [append.prepare(written, sizes(KV_HEADS, CAPACITY)), attention.prepare(read, sizes(HEADS, CAPACITY))]);
  delete device.createBindGroup;
  const step = cache.prepare(1, { q, k: k_new, v: v_new, out });

  function prepared(pass) {
    for (const call of calls) call.encode(pass);
  }
  function modelStep(pass) {
    for (let layer = 0; layer < LAYERS; layer++) step.encode(pass, layer);
  }
  function encode(pass, kv_len = CAPACITY) {
    for (const [written, read] of arrays) {
      append.encode(pass, written, sizes(KV_HEADS, CAPACITY));
      attention.encode(pass, read, sizes(HEADS, kv_len));
    }
  }
  let length = 0;
  const growing = (pass) => encode(pass, ++length);

  // The hand-written side pays for no checks, and has its parameters and descriptors ready.
  const dispatches = calls.flatMap((call) => call.dispatches).map(({ pipeline, group, x, y, z }) =>
    ({ pipeline, group, descriptor: descriptors.get(group), x, y, z }));
  function cached(pass) {
    for (const { pipeline, group, x, y, z } of dispatches) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(x, y, z);
    }
  }
  function fresh(pass) {
    for (const { pipeline, descriptor, x, y, z } of dispatches) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, device.createBindGroup(descriptor));
      pass.dispatchWorkgroups(x, y, z);
    }
  }
  return {
    prepared: { "prepared calls": [prepared, cached], "a model's step": [modelStep, cached] },
    unprepared: { "the same sizes": [encode, fresh], "a new `kv_len` for each token": [growing, fresh] },
  };
}

// The tokens are never submitted, so a CPU driver's kernels take no time from the host.
async function secondsOfToken(device, record) {
  // Frees the last round's bind groups: lavapipe crashes once it holds 65,000 of them.
  globalThis.gc?.();
  await new Promise((resume) => setTimeout(resume, 5));
  device.queue.submit([device.createCommandEncoder().finish()]);
  await device.queue.onSubmittedWorkDone();
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  const start = performance.now();
  for (let token = 0; token < TOKENS; token++) record(pass);
  const elapsed = performance.now() - start;
  pass.end();
  encoder.finish();
  return elapsed / TOKENS / 1000;
}

// For each case, the medians of its two sides, which alternate and swap places.
export async function measure(gpu, suite) {
  const device = await (await gpu.requestAdapter()).requestDevice();
  device.pushErrorScope("validation");
  const results = {};
  for (const [name, sides] of Object.entries((await casesOn(device))[suite])) {
    const times = [[], []];
    for (let round = 0; round < WARM_ROUNDS + ROUNDS; round++) {
      for (const i of round % 2 ? [0, 1] : [1, 0]) times[i].push(await secondsOfToken(device, sides[i]));
    }
    results[name] = times.map((all) => all.slice(WARM_ROUNDS).sort((a, b) => a - b)[ROUNDS >> 1]);
  }
  const error = await device.popErrorScope();
  if (error) throw new Error(error.message);
  return results;
}
