// ---- A model: its caches, and the steps that fill and read them ----

const DEFAULT_CHUNK = 256;

// An append reads the lengths before a step, and attention those after it.
const ADVANCE = `
@group(0) @binding(0) var<storage, read_write> before: array<i32>;
@group(0) @binding(1) var<storage, read_write> after: array<i32>;
@group(0) @binding(2) var<storage, read> tokens: array<i32>;

@compute @workgroup_size(${WORDS_IN_A_GROUP})
fn main(@builtin(global_invocation_id) id: vec3u) {
  if (id.x >= arrayLength(&tokens)) { return; }
  before[id.x] = after[id.x];
  after[id.x] += tokens[id.x];
}`;

function demandInteger(name, value, least, most, reason = "") {
  demand(Number.isInteger(value) && least <= value && value <= most, () =>
    `${name} must be an integer from ${least} to ${most}${reason}; found ${shown(value)}.`);
}

function forEachSequence(name, given, batch) {
  if (!Array.isArray(given) && !ArrayBuffer.isView(given)) return Array(batch).fill(given);
  demand(given.length === batch, () =>
    `${name} must be one number, or one for each of ${batch} sequences; found ${given.length}.`);
  return [...given];
}

const integers = (device, values) => filledBuffer(device, USAGE.STORAGE, Int32Array.from(values).buffer);

// The sizes of a layer's cache. A ring is a single page, which every entry of the table names. A
// chunk is appended before its first query attends, so the ring holds that query's window too.
function cacheSizes({ window }, { batch, capacity, chunk }) {
  if (window === null) return { batch, kv_len: capacity };
  let ring = Math.min(window - 1 + chunk, capacity);
  // The table holds whole rings, which must not reach past what the kernels take.
  while (roundUp(capacity, ring) > LONGEST_CACHE) ring++;
  return { batch, kv_len: roundUp(capacity, ring), pages: batch, page_size: ring };
}

class Cache {
  #model;
  #options;
  #memory;
  #layers;
  #progress;
  #before;
  #after;
  #pages;
  // Gives the device the lengths of `truncate`, before the next step.
  #rewind = null;

  constructor(model, options) {
    const { batch } = (this.#options = options);
    const memory = (this.#memory = new Memory(model.device));
    this.#model = model;
    this.bytes = 0;
    this.#layers = layers.map((layer, index) => {
      const sizes = cacheSizes(layer, options);
      // Whatever the append kernel updates is the cache.
      const entries = KINDS[layer.kind].append[0].programs[0].manifest.arrays;
      const stored = entries.filter(({ role }) => role === "updated").map((entry) => {
        const shape = evaluateAll(entry.default_shape ?? entry.shape, { ...sizes, heads: layer.kv_heads });
        const bytes = bytesOf({ ...entry, shape }, {});
        this.bytes += bytes;
        return [entry.name, { buffer: memory.scratch(`${entry.name} of layer ${index}`, bytes).buffer, shape }];
      });
      return { sizes, stored };
    });
    [this.#before, this.#after] = ["before", "after"].map((x) => memory.scratch(`lengths ${x}`, 4 * batch));
    this.#pages = { buffer: integers(model.device, Array(batch).keys()), strides: [1, 0] };
    const rings = this.#layers.map(({ sizes }) => sizes.page_size ?? Infinity);
    this.#progress = new Progress(options, Math.min(...rings));
  }

  get lengths() {
    return [...this.#progress.lengths];
  }

  prepare(tokens, arrays) {
    this.#demandAlive();
    const { batch, chunk } = this.#options;
    const counts = forEachSequence("tokens", tokens, batch);
    for (const count of counts) demandInteger("tokens", count, 0, chunk, ", the cache's chunk");
    demand(!Array.isArray(arrays) || arrays.length === layers.length, () =>
      `Pass arrays for each of ${layers.length} layers, or one set for all; found ${arrays.length}.`);
    const { device, advance } = this.#model;
    const [q_len, q_lens] = [Math.max(...counts), integers(device, counts)];
    const dispatches = layers.map((_, index) => {
      try {
        return this.#layerDispatches(index, Array.isArray(arrays) ? arrays[index] : arrays, q_len, q_lens);
      } catch (error) {
        throw failure(error.name, `In layer ${index}: ${error.message.replace(/\b([kv])_new\b/g, "$1")}`);
      }
    });
    dispatches[0].unshift(dispatchOf(device, {
      pipeline: advance,
      layout: advance.getBindGroupLayout(0),
      resources: [{ buffer: this.#before.buffer }, { buffer: this.#after.buffer }, { buffer: q_lens }],
      grid: [Math.ceil(batch / WORDS_IN_A_GROUP)],
    }));
    return { encode: (encoder, layer) => this.#encode(encoder, layer, counts, dispatches) };
  }

  #layerDispatches(index, given, q_len, q_lens) {
    const { kind, heads, kv_heads, sinks: hasSinks } = layers[index];
    const names = ["q", "k", "v", "out", ...(hasSinks ? ["sinks"] : [])];
    demand(given && typeof given === "object", () =>
      `Pass the buffers { ${names.join(", ")} }; found ${shown(given)}.`);
    demandKnown("array", given, names, "model");
    const [{ q, k, v, out, sinks }, { sizes, stored }] = [given, this.#layers[index]];
    const { append, attention } = this.#model.kernels[kind];
    const shared = { q_lens, page_table: sizes.pages && this.#pages };
    const cache = Object.fromEntries(stored.map(([name, view]) => [name.replace("_cache", ""), view]));
    return [
      append.prepare(
        { ...shared, ...Object.fromEntries(stored), k_new: k, v_new: v, kv_lens: this.#before.buffer },
        { ...sizes, q_len, heads: kv_heads }),
      attention.prepare(
        { ...shared, ...cache, q, out, sinks, kv_lens: this.#after.buffer },
        { ...sizes, q_len, heads }),
    ].flatMap((call) => call.dispatches);
  }

  #encode(encoder, layer, counts, dispatches) {
    this.#demandAlive();
    this.#progress.demandNext(counts, layer);
    if (this.#rewind) recordDispatches(encoder, this.#rewind);
    this.#rewind = null;
    recordDispatches(encoder, dispatches[layer]);
    this.#progress.note(counts, layer);
  }

  truncate(lengths) {
    this.#demandAlive();
    const kept = forEachSequence("lengths", lengths, this.#options.batch);
    this.#progress.truncate(kept);
    const { device, copy } = this.#model;
    const source = { ...this.#after, buffer: integers(device, kept) };
    const steps = [...wordSteps(this.#memory, copy, this.#after, source)];
    this.#rewind = steps.map((step) => dispatchOf(device, step));
  }

  #demandAlive() {
    if (!this.#memory.epoch && !this.#model.isDestroyed) return;
    throw failure("InputError", `This ${this.#memory.epoch ? "cache" : "model"} was destroyed.`);
  }

  destroy() {
    this.#memory.destroy();
  }
}

async function loadModel(device, options) {
  const kinds = Object.entries(KINDS).map(async ([name, bundles]) => {
    const attention = await loadChosen(device, bundles.attention, options);
    return [name, { attention, append: await loadBest(device, bundles.append) }];
  });
  const kernels = Object.fromEntries(await Promise.all(kinds));
  const [advance, copy] = [await utility(device, ADVANCE), await utility(device, COPY)];
  const model = { device, kernels, advance, copy, isDestroyed: false };
  return {
    kinds: Object.entries(kernels).map(([kind, { attention: { arch, passedOver } }]) =>
      ({ kind, arch, passedOver })),
    createCache(options) {
      demand(!model.isDestroyed, () => "This model was destroyed.");
      const given = options ?? {};
      demandKnown("option", given, ["capacity", "batch", "chunk"], "cache");
      const { capacity, batch = 1, chunk = DEFAULT_CHUNK } = given;
      demandInteger("capacity", capacity, 1, LONGEST_CACHE, ", the most that this model's kernels take");
      demandInteger("batch", batch, 1, 65535);
      demandInteger("chunk", chunk, 1, LARGEST_INT);
      return new Cache(model, { capacity, batch, chunk });
    },
    destroy() {
      model.isDestroyed = true;
      for (const kernel of Object.values(kernels).flatMap(Object.values)) kernel.destroy();
    },
  };
}
