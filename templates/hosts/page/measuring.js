// ---- Checking and timing ----

const TIMED_MILLISECONDS = 40;
// A longer call goes in slices, since a watchdog ends a submission that takes 2 s.
const LONGEST_SUBMISSION = 250;
const MOST_REPEATS = 1000;
const ROUNDS = 3;

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).arrayBuffer();
}

async function uploaded(device, { shape, dtype, pattern }) {
  const size = roundUp(product(shape) * ITEM_BYTES[dtype], 4);
  demand(size <= device.limits.maxBufferSize, () =>
    `An array of ${count(size)} bytes is too large for this device.`, "UnsupportedError");
  const [content, period] = [new Uint8Array(size), new Uint8Array(await unpacked(pattern))];
  content.set(period);
  for (let filled = period.length; filled && filled < size; filled *= 2) {
    content.copyWithin(filled, 0, filled);
  }
  return { buffer: filledBuffer(device, USAGE.STORAGE | USAGE.COPY_SRC, content.buffer), shape };
}

async function uploadedAll(device, arrays) {
  const pairs = Object.entries(arrays).map(async ([name, x]) => [name, await uploaded(device, x)]);
  return Object.fromEntries(await Promise.all(pairs));
}

function halfToNumber(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  const size = exponent === 31 ? (fraction ? NaN : Infinity)
    : exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  return bits >> 15 ? -size : size;
}

function numbersOf(content, { dtype, shape }) {
  if (dtype === "float32") return new Float32Array(content, 0, product(shape));
  const halves = new Uint16Array(content, 0, product(shape));
  if (dtype === "float16") return Float32Array.from(halves, halfToNumber);
  return new Float32Array(Uint32Array.from(halves, (bits) => bits << 16).buffer);
}

// The largest error as a share of its bound. Outputs start as NaN, so an unwritten one fails.
async function shareUsed(found, { step, may_be_nan: mayBeNaN, values, bounds }) {
  if (!mayBeNaN && found.some(Number.isNaN)) return Infinity;
  const [wanted, allowed] = [await unpacked(values), await unpacked(bounds)]
    .map((content) => new Float32Array(content));
  return wanted.reduce((worst, value, i) => {
    const result = found[i * step];
    if (result === value || Object.is(result, value)) return worst;
    const share = Math.abs(result - value) / allowed[i];
    return Math.max(worst, Number.isNaN(share) ? Infinity : share);
  }, 0);
}

async function runCheck(device, kernel, { name, sizes, arrays, expected }) {
  const buffers = await uploadedAll(device, arrays);
  const launch = () => {
    kernel.submit(buffers, sizes);
    return Promise.all(Object.keys(expected).map((key) => readBack(device, buffers[key].buffer)));
  };
  const [first, second] = [await launch(), await launch()];
  Object.values(buffers).forEach(({ buffer }) => buffer.destroy());
  const shares = await Promise.all(Object.entries(expected).map(([key, oracle], i) =>
    shareUsed(numbersOf(first[i], arrays[key]), oracle)));
  const repeatable = first.every((content, i) => {
    const again = new Uint32Array(second[i]);
    return new Uint32Array(content).every((word, j) => word === again[j]);
  });
  const share = Math.max(...shares);
  return { name, share, repeatable, ok: share <= 1 && repeatable };
}

// By the device's clock, unless it has none or leaves its timestamps 0, as Metal may.
// Browsers coarsen both clocks, hence the repeats.
async function millisecondsEach(device, record, repeats) {
  const hasClock = device.features.has("timestamp-query");
  const querySet = hasClock && device.createQuerySet({ type: "timestamp", count: 2 });
  const timestampWrites = { querySet, beginningOfPassWriteIndex: 0, endOfPassWriteIndex: 1 };
  const stamps = device.createBuffer({ size: 16, usage: GPUBufferUsage.QUERY_RESOLVE | USAGE.COPY_SRC });
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass(hasClock ? { timestampWrites } : {});
  for (let i = 0; i < repeats; i++) record(pass);
  pass.end();
  if (hasClock) encoder.resolveQuerySet(querySet, 0, 2, stamps, 0);
  const start = performance.now();
  device.queue.submit([encoder.finish()]);
  const [begin, end] = new BigUint64Array(await readBack(device, stamps));
  const elapsed = begin && end > begin ? Number(end - begin) / 1e6 : performance.now() - start;
  stamps.destroy();
  if (hasClock) querySet.destroy();
  return Math.max(elapsed, 0.1) / repeats;
}

async function millisecondsInSlices(device, kernel, buffers, sizes) {
  await device.queue.onSubmittedWorkDone();
  const start = performance.now();
  kernel.submit(buffers, sizes);
  await device.queue.onSubmittedWorkDone();
  return Math.max(performance.now() - start, 0.1);
}

async function runTiming(device, kernel, buffers, sizes) {
  const record = (pass) => kernel.encode(pass, buffers, sizes);
  let estimate = await millisecondsInSlices(device, kernel, buffers, sizes);
  const times = [];
  // The first round raises the GPU's clock, and is not counted.
  for (let round = 0; round <= ROUNDS; round++) {
    const repeats = Math.min(Math.ceil(TIMED_MILLISECONDS / estimate), MOST_REPEATS);
    estimate = estimate > LONGEST_SUBMISSION
      ? await millisecondsInSlices(device, kernel, buffers, sizes)
      : await millisecondsEach(device, record, repeats);
    times.push(estimate);
  }
  return times.slice(1).sort((a, b) => a - b)[ROUNDS >> 1];
}
