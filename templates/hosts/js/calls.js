// ---- Prepared calls, and finding them again ----

// So many are remembered, with their bind groups. Then all are forgotten.
const MOST_CALLS = 1024;

class PreparedCall {
  #memory;
  #epoch;
  #slices;

  constructor(memory, plan, buffers) {
    plan.views.forEach((view, i) => demandHolds(buffers[i], view));
    this.#memory = memory;
    this.#epoch = memory.epoch;
    this.#slices = plan.slices.map((steps) =>
      steps.map((step) => dispatchOf(memory.device, step, buffers)));
    this.dispatches = this.#slices.length === 1 ? this.#slices[0] : this.#slices.flat();
  }

  encode(encoder) {
    this.#demandAlive();
    recordDispatches(encoder, this.dispatches);
  }

  submit() {
    this.#demandAlive();
    for (const dispatches of this.#slices) submitDispatches(this.#memory.device, dispatches);
  }

  #demandAlive() {
    if (this.#epoch === this.#memory.epoch) return;
    throw failure("InputError", "This call's kernel was destroyed. Prepare the call again.");
  }
}

// Nested maps, with a level for each of `keys`.
function lookUp(tree, keys) {
  for (let i = 0; tree && i < keys.length; i++) tree = tree.get(keys[i]);
  return tree;
}

function store(tree, keys, value) {
  for (let i = 0; i < keys.length - 1; i++) {
    if (!tree.has(keys[i])) tree.set(keys[i], new tree.constructor());
    tree = tree.get(keys[i]);
  }
  tree.set(keys.at(-1), value);
  return value;
}

function addList(keys, list) {
  if (Array.isArray(list)) keys.push(Array, list.length, ...list);
  else keys.push(list);
}

// A model's layers share a plan, and each keeps its bind groups for as long as its buffers live.
class Calls {
  #memory;
  #programs;
  #arrayNames;
  #sizeNames;
  #plans = new Map();
  #callCount = 0;

  constructor(device, programs) {
    const { arrays, sizes, options } = programs[0].manifest;
    this.#memory = new Memory(device);
    this.#programs = programs;
    this.#arrayNames = arrays.filter(isCallers).map((entry) => entry.name);
    this.#sizeNames = [...sizes, ...options];
  }

  prepared(arrays, sizes) {
    const buffers = this.#arrayNames.map((name) => bufferOf(arrays?.[name]));
    const keys = this.#keysOf(arrays ?? {}, sizes ?? {}, buffers);
    const plan = lookUp(this.#plans, keys) ?? store(this.#plans, keys,
      { ...planOf(this.#memory, this.#programs, arrays, sizes), calls: new WeakMap() });
    return lookUp(plan.calls, buffers) ?? this.#newCall(plan, buffers);
  }

  // All that `planOf` reads. Nothing is checked here: the keys of a bad call are never stored.
  #keysOf(arrays, sizes, buffers) {
    const keys = [firstUnknown(arrays, this.#arrayNames) ?? firstUnknown(sizes, this.#sizeNames)];
    this.#arrayNames.forEach((name, i) => {
      const given = arrays[name];
      keys.push(given == null ? null : buffers.indexOf(buffers[i]));
      if (given === buffers[i]) return;
      keys.push(VIEW_KEYS, firstUnknown(given, VIEW_KEYS), given.offset);
      addList(keys, given.shape);
      addList(keys, given.strides);
    });
    // Last, since they change most often, and each new key starts a branch.
    for (const name of this.#sizeNames) keys.push(sizes[name]);
    return keys;
  }

  #newCall(plan, buffers) {
    if (++this.#callCount % MOST_CALLS === 0) this.#plans.clear();
    return store(plan.calls, buffers, new PreparedCall(this.#memory, plan, buffers));
  }

  destroy() {
    this.#plans.clear();
    this.#memory.destroy();
  }
}
