// ---- The verdict, and the result to download ----

const KERNEL_FEATURES = ["shader-f16", "subgroups", SUBGROUP_MATRIX];
// A smaller gain over the schedule in use is noise.
const WORTHWHILE = 1.02;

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

// Without times, the one in use stays.
function winnerOf(trials, kind) {
  const cost = (trial) => (trial.ms ?? 1e9) / (trial.isInUse ? WORTHWHILE : 1);
  return trials.filter((trial) => trial.kind === kind && trial.ok).sort((a, b) => cost(a) - cost(b))[0];
}

function resultOf(data, { device, described }, trials) {
  const { vendor = "", architecture = "" } = device.adapterInfo ?? {};
  const record = ({ arch, manifest, ok, ms, kind }) =>
    ({ arch, schedule: manifest.schedule, ok, ms, shape: data.timings[kind].shape });
  const winners = Object.keys(data.timings).map((kind) => winnerOf(trials, kind));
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

function gainText(trials, kind) {
  const all = trials.filter((trial) => trial.kind === kind);
  const [winner, used] = [winnerOf(all, kind), all.find((trial) => trial.isInUse)];
  const gain = !winner ? "no kernel passed, so emit will refuse this result"
    : !used?.ok ? "the result picks a kernel that passed, in place of one that did not"
    : !winner.ms || !used.ms ? "nothing was timed, so the result changes nothing"
    : all.length === 1 ? "only the kernel in use has been tried"
    : winner === used ? `no gain, as none of ${all.length} beats the kernel in use by 2%`
    : `the fastest of ${all.length} is ${(used.ms / winner.ms).toFixed(2)} times as fast as the one in use`;
  return `${TITLES[kind]}: ${gain}.`;
}

function showVerdict(trials, data, { described }) {
  const failed = trials.filter((trial) => !trial.ok);
  if (!trials.some((trial) => trial.isInUse)) {
    showStatus("failed", "The module loads none of its kernels on this device", "“This device” says why.");
  } else if (failed.length) {
    const used = failed.some((trial) => trial.isInUse);
    showStatus("failed", `${failed.length} of ${counted(trials.length, "kernel")} failed on this device`, used
      ? "The module would use one that failed. A result picks only among those that passed."
      : "The module uses none of them here, and the result will not pick one.");
  } else {
    const subject = ["The kernel agrees", "Both kernels agree"][trials.length - 1] ?? `All ${trials.length} kernels agree`;
    showStatus("passed", `${subject} with the oracle`,
      `${data.checks.length} cases each, against float64 results, on ${described.name}.`);
  }
  byId("gain").textContent = Object.keys(data.timings).map((kind) => gainText(trials, kind)).join("\n");
}
