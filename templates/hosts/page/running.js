// ---- The run, and its result ----

const KERNEL_FEATURES = ["shader-f16", "subgroups", SUBGROUP_MATRIX];
// A smaller gain over the schedule in use is noise.
const WORTHWHILE = 1.02;

async function findAdapter() {
  demand(navigator.gpu, () => "This browser has no WebGPU, or the page is not on https or localhost.");
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  demand(adapter, () => "This browser offers no WebGPU adapter.");
  return adapter;
}

// An entry of a device file.
function describeDevice(device, offer) {
  const { vendor, architecture, description } = device.adapterInfo ?? {};
  const lanes = Math.min(offer.lanes, 32);
  const matricesFit = offer.lanesAreExact && lanes === offer.lanes && offer.features.has(SUBGROUP_MATRIX);
  const typesAt = (size) => ["f16", "f32"].filter((type) => offer.matrixSizes(type).includes(size));
  const matrixSize = matricesFit && [16, 8].find((size) => typesAt(size).length);
  const usable = { "shader-f16": true, subgroups: lanes, [SUBGROUP_MATRIX]: matrixSize };
  return {
    name: description || [vendor, architecture].filter(Boolean).join(" ") || "unnamed",
    driver: navigator.userAgent,
    arch: {
      name: "DEVICE.json",
      target: "wgsl",
      features: KERNEL_FEATURES.filter((name) => offer.features.has(name) && usable[name]),
      shared_bytes: offer.sharedBytes,
      max_threads: offer.threads,
      subgroup_size: lanes,
      storage_buffers: offer.storageBuffers,
      ...(matrixSize && { matrix_size: matrixSize, matrix_types: typesAt(matrixSize) }),
    },
  };
}

// Only a kernel that passes every check is timed.
async function runTrial(device, trial, checks, workload) {
  device.pushErrorScope("validation");
  device.pushErrorScope("out-of-memory");
  try {
    const kernel = await loadPrograms(device, [trial]);
    const results = [];
    for (const check of checks) results.push(await runCheck(device, kernel, check));
    Object.assign(trial, { checks: results, ok: results.every(({ ok }) => ok) });
    if (trial.ok) trial.ms = await runTiming(device, kernel, workload.buffers, workload.sizes);
    kernel.destroy();
  } catch (error) {
    trial.error = error.message;
  }
  for (const error of [await device.popErrorScope(), await device.popErrorScope()]) {
    trial.error ??= error?.message;
  }
  if (trial.error) Object.assign(trial, { ok: false, ms: undefined });
}

function winnerOf(trials) {
  const cost = (trial) => trial.ms / (trial.isInUse ? WORTHWHILE : 1);
  return trials.filter((trial) => trial.ok).sort((a, b) => cost(a) - cost(b))[0];
}

function resultOf(data, device, described, trials) {
  const { vendor = "", architecture = "" } = device.adapterInfo ?? {};
  const record = ({ arch, manifest, ok, ms, kind }) =>
    ({ arch, schedule: manifest.schedule, ok, ms, shape: data.timings[kind].shape });
  const winners = Object.keys(data.timings).map((kind) =>
    winnerOf(trials.filter((trial) => trial.kind === kind)));
  return {
    version: data.versions.device,
    devices: [described],
    tuning: {
      version: data.versions.tuning,
      spec: data.digest,
      adapter: { vendor, architecture },
      winners: winners.filter(Boolean).map(record),
      trials: trials.map(record),
    },
  };
}

function download(result) {
  const file = new Blob([`${JSON.stringify(result, null, 2)}\n`], { type: "application/json" });
  Object.assign(element("a"), { href: URL.createObjectURL(file), download: "device.json" }).click();
}

function showVerdict(trials, checks, described) {
  const failed = trials.filter((trial) => !trial.ok);
  if (failed.length) {
    const used = failed.some((trial) => trial.isInUse);
    showStatus("failed", `${failed.length} of ${trials.length} kernels failed on this device`, used
      ? "The module would use one of them. A result picks only among those that passed."
      : "The module uses none of them here, and the result will not pick one.");
  } else {
    const subject = trials.length > 1 ? `All ${trials.length} kernels agree` : "The kernel agrees";
    showStatus("passed", `${subject} with the oracle`,
      `${checks.length} cases each, against float64 results, on ${described.name}.`);
  }
}

// Bundled and default schedules run at once, and their neighbours when the visitor asks.
async function runAll(data) {
  const trials = data.candidates;
  const adapter = await findAdapter();
  const features = [...KERNEL_FEATURES, "timestamp-query"];
  const device = await adapter.requestDevice(descriptorFor(adapter, features));
  const offer = await offerOf(device, adapter.info);
  for (const trial of trials) trial.lacks = shortfalls(trial, offer).join(", ");
  const bundle = inOrderFor(device, data.bundles).find(({ candidates }) =>
    candidates.every((index) => !trials[index].lacks));
  bundle?.candidates.forEach((index) => (trials[index].isInUse = true));
  const described = describeDevice(device, offer);
  showDevice(described, bundle?.arch);
  demand(bundle, () => "This device can run none of the module's bundles.");

  const workloads = {};
  for (const [kind, { arrays, sizes }] of Object.entries(data.timings)) {
    workloads[kind] = { buffers: await uploadedAll(device, arrays), sizes };
  }
  const done = [];
  const lost = device.lost.then(({ message }) => failure("DeviceError", `The device was lost: ${message}`));
  async function run(queue) {
    queue.forEach((trial) => (trial.isListed = true));
    for (const [number, trial] of queue.entries()) {
      showStatus("running", `Checking and timing kernel ${number + 1} of ${queue.length}`,
        "Keep this tab in front, and the GPU otherwise idle.");
      byId("progress").value = number / queue.length;
      showTables(trials, data.timings);
      const loss = await Promise.race([runTrial(device, trial, data.checks, workloads[trial.kind]), lost]);
      if (loss) throw loss;
      done.push(trial);
    }
    showTables(trials, data.timings);
    showTrial(done.find((trial) => !trial.ok) ?? done.findLast((trial) => trial.isInUse));
    showVerdict(done, data.checks, described);
  }

  const runnable = trials.filter((trial) => !trial.lacks);
  await run(runnable.filter((trial) => !trial.is_neighbour));
  byId("download").disabled = false;
  byId("download").onclick = () => download(resultOf(data, device, described, done));

  const rivals = runnable.filter((trial) => trial.is_neighbour);
  const tune = byId("tune");
  Object.assign(tune, { hidden: !rivals.length, textContent: `Try ${rivals.length} more schedules` });
  await new Promise((resolve) => (tune.onclick = resolve));
  tune.hidden = true;
  await run(rivals);
}

const data = JSON.parse(byId("data").textContent);
showSpec(data);
showTrial(data.candidates[data.bundles[0].candidates.at(-1)]);
showMask(data.mask);
runAll(data).catch((error) => showStatus("stopped", "The kernels could not be checked", error.message));
