// ---- Reading a call ----

const ITEM_BYTES = {
  float32: 4, int32: 4, float16: 2, bfloat16: 2, float8_e4m3fn: 1, int8: 1, uint8: 1, bool: 1,
};
const LARGEST_INT = 2 ** 31 - 1;
const VIEW_KEYS = ["buffer", "offset", "shape", "strides"];

const isCallers = (entry) => ["input", "output", "updated"].includes(entry.role);
const bufferOf = (given) => given?.buffer ?? given;

// The sizes and scalars, under the manifest's names.
function readSizes(manifest, sizes) {
  demand(sizes && typeof sizes === "object", () =>
    `Pass the sizes { ${manifest.sizes.join(", ")} }; found ${shown(sizes)}.`);
  demandKnown("size or option", sizes, [...manifest.sizes, ...manifest.options]);
  const values = { ...manifest.scalars, offset_is_given: Number(sizes.q_offset != null) };
  for (const name of manifest.sizes) {
    values[name] = sizes[name];
    demand(isCount(values[name]) && values[name] <= LARGEST_INT, () =>
      `${name} must be an integer from 0 to ${LARGEST_INT}; found ${shown(values[name])}.`);
  }
  const { scale, q_offset: offset } = sizes;
  if (scale != null) {
    demand(typeof scale === "number" && Number.isFinite(Math.fround(scale)), () =>
      `scale must be finite in float32; found ${shown(scale)}.`);
    values.scale = scale;
  }
  if (offset != null && offset !== "end") {
    demand(Number.isSafeInteger(offset), () =>
      `q_offset must be "end" or an integer; found ${shown(offset)}.`);
    Object.assign(values, { align_end: 0, q_shift: offset });
  }
  return values;
}

// A view of each of the caller's arrays. Adds their sizes, strides and bases to `values`. In place
// of its buffer, a view has a `slot`: the number of the first array in that buffer.
function readArrays(memory, manifest, arrays, values) {
  const entries = manifest.arrays.filter(isCallers);
  const names = entries.map((entry) => entry.name);
  demand(arrays && typeof arrays === "object", () =>
    `Pass the buffers { ${names.join(", ")} }; found ${shown(arrays)}.`);
  demandKnown("array", arrays, names);
  const buffers = names.map((name) => bufferOf(arrays[name]));
  const views = entries.map((entry, i) =>
    readArray(memory, entry, arrays[entry.name], buffers.indexOf(buffers[i]), values));
  const used = views.filter((view) => view.bytes);
  for (const written of used.filter((view) => view.isWritten)) {
    for (const other of used.filter((view) => view !== written)) demandApart(written, other);
  }
  return new Map(views.map((view) => [view.name, view]));
}

function readArray(memory, entry, given, slot, values) {
  const { name, dtype } = entry;
  demand(given != null, () => `This kernel takes ${name}, which the call lacks.`);
  const parts = given.buffer ? given : { buffer: given };
  const { buffer, offset = 0 } = parts;
  demand(typeof buffer.usage === "number", () =>
    `${name} must be a GPUBuffer, or { buffer, offset, shape, strides } with one.`);
  demandKnown(`key in ${name} named`, parts, VIEW_KEYS);
  const step = entry.offset_step ?? memory.alignment;
  demand(isCount(offset) && offset % step === 0, () =>
    `The offset of ${name} must be a multiple of ${step} bytes; found ${shown(offset)}.`);

  const shape = readShape(entry, parts.shape, values);
  const strides = readStrides(entry, parts.strides, shape);
  const span = shape.includes(0) ? 0 : 1 + sum(shape.map((size, i) => (size - 1) * strides[i]));
  // `offset` and `bytes` are those of the binding, which starts `lead` bytes before the array.
  const lead = span && offset % memory.alignment;
  const bytes = roundUp(lead + span * ITEM_BYTES[dtype], 4);
  const isWritten = entry.role !== "input";
  const fillsWords = lead % 4 === 0 && product(shape) * ITEM_BYTES[dtype] === bytes - lead;
  const isReplaced = entry.role === "output" && fillsWords;
  const view = { name, dtype, shape, slot, offset: offset - lead, lead, bytes, isWritten, isReplaced };
  demandHolds(buffer, view);
  demand(!entry.strides || entry.alignment || span <= LARGEST_INT, () =>
    `${name} spans ${span} elements, and tables are indexed in 32 bits.`, "UnsupportedError");
  Object.assign(values, entry.sets);
  values[`${name}_base`] = (0 - lead) / ITEM_BYTES[dtype];
  if (entry.strides) {
    const numbers = [...shape, ...strides];
    [...entry.shape, ...entry.strides].forEach((formula, i) => {
      if (typeof formula === "string") values[formula] ??= numbers[i];
    });
  }
  return view;
}

function demandHolds(buffer, { name, dtype, shape, offset, lead, bytes }) {
  demand(buffer?.usage & USAGE.STORAGE, () =>
    `${name} needs the usage GPUBufferUsage.STORAGE, on a GPUBuffer.`);
  demand(!bytes || offset + bytes <= buffer.size, () =>
    `${name} is ${dtype}${shown(shape)} and needs ${bytes - lead} bytes from offset ` +
    `${offset + lead}; its buffer has ${buffer.size}.`);
}

// Leading axes that are left out have size 1.
function withAllAxes(what, list, entry, filler, least) {
  const rank = entry.shape.length;
  const counts = Array.isArray(list) && list.every(isCount);
  demand(counts && least <= list.length && list.length <= rank, () =>
    `The ${what} of ${entry.name} must be ${rank} integers of 0 or more; found ${shown(list)}.`);
  return [...Array(rank - list.length).fill(filler), ...list];
}

function readShape(entry, given, values) {
  const wanted = evaluateAll(entry.default_shape ?? entry.shape, values);
  const isKnown = !wanted.includes(undefined);
  if (given == null) {
    demand(isKnown, () => `Only you know the shape of ${entry.name}. Pass { buffer, shape }.`);
    return wanted;
  }
  const least = entry.needs_all_axes ? entry.shape.length : 0;
  const shape = withAllAxes("shape", given, entry, 1, least);
  demand(!isKnown || shape.every((size, axis) => size === wanted[axis]), () =>
    `For these sizes, ${entry.name} must have the shape ${shown(wanted)}; found ${shown(given)}.`);
  return shape;
}

function readStrides(entry, given, shape) {
  const packed = shape.map((_, axis) => product(shape.slice(axis + 1)));
  const moves = shape.map((size) => size > 1 && !shape.includes(0));
  // An axis that moves and has no stride would broadcast in silence.
  const least = moves.includes(true) ? shape.length - moves.indexOf(true) : 0;
  const strides = given == null ? packed : withAllAxes("strides", given, entry, 0, least);
  const refuse = (axisHolds, rule) =>
    demand(strides.every((stride, axis) => !moves[axis] || axisHolds(stride, axis)), () =>
      `${entry.name} ${rule}; found the strides ${shown(strides)}.`);
  if (!entry.strides) refuse((stride, axis) => stride === packed[axis], "must be packed");
  if (entry.alignment) {
    const step = entry.alignment / ITEM_BYTES[entry.dtype];
    refuse(
      (stride, axis) => (axis === shape.length - 1 ? stride === 1 : stride % step === 0),
      `must have contiguous rows that lie multiples of ${step} elements apart`);
  }
  if (entry.role !== "input") refuse((stride) => stride > 0, "is written, so it cannot broadcast");
  // Each axis must step over all that those with shorter strides reach.
  const reach = (axis) => 1 + sum(strides.map((stride, other) =>
    (moves[other] && other !== axis && stride <= strides[axis] ? (shape[other] - 1) * stride : 0)));
  if (entry.role !== "input") refuse((stride, axis) => stride >= reach(axis), "is written, so it cannot overlap itself");
  return strides.map((stride, axis) => (moves[axis] ? stride : 0));
}

// Ends are rounded up to whole words, so two arrays that pass have no word in common.
function demandApart(written, other) {
  const precedes = (a, b) => a.offset + a.bytes <= b.offset + b.lead;
  demand(written.slot !== other.slot || precedes(written, other) || precedes(other, written), () =>
    `${written.name} and ${other.name} overlap. Give ${written.name} a range of its own.`);
}

function derive(manifest, values) {
  evaluateInOrder(manifest.derived, values);
  for (const { holds, message } of [...manifest.checks, ...manifest.preconditions]) {
    demand(evaluate(holds, values), () => {
      const sizes = manifest.sizes.map((name) => `${name} ${values[name]}`);
      return `For this kernel, ${message}; found ${sizes.join(", ")}.`;
    });
  }
}
