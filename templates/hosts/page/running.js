// ---- The run ----

const CPU_ADAPTERS = /swiftshader|llvmpipe|lavapipe|basic render|\bwarp\b/i;

// Why there is no adapter, and what to do about it.
function showNoWebGpu() {
  const without = "Or run “attngen verify” with the same spec, which needs no browser.";
  const [cause, ...advice] = !isSecureContext ? [
    "Browsers offer WebGPU only to a secure page.",
    "Open this file from the disk, or serve it over https or from localhost.",
  ] : !navigator.gpu ? [
    "This browser has no WebGPU.",
    "Open this page in Chrome or Edge 113, Safari 26 or Firefox 141, or a later one. On Android, use Chrome 121 or later.",
    without,
  ] : [
    "This browser has WebGPU, but offers no adapter.",
    "Turn on graphics acceleration in its settings, update the GPU's driver, and restart it.",
    "On Linux, Chrome may need the flags --enable-unsafe-webgpu --enable-features=Vulkan.",
    without,
  ];
  showStatus("unavailable", "The kernels cannot run here", `${cause} The mask and the source below need none.`, advice);
}

// A device, with all that dies with it. Null if there is no adapter.
async function openSession() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) return null;
  const device = await adapter.requestDevice(descriptorFor(adapter, [...KERNEL_FEATURES, "timestamp-query"]));
  const { isFallbackAdapter = adapter.isFallbackAdapter, architecture, description } = adapter.info ?? {};
  const offer = await offerOf(device, adapter.info);
  const session = {
    device,
    offer,
    described: describeDevice(device, offer),
    isCpu: isFallbackAdapter || CPU_ADAPTERS.test(`${architecture} ${description}`),
    workloads: {},
  };
  session.lost = device.lost.then(({ message }) => (session.loss = message.trim() || "No reason was given."));
  return session;
}

// By the module's own code, so that a shader which does not compile is passed over here too.
async function markInUse({ device, described }, { bundles, candidates }) {
  // Two files may have one name, so a bundle's `arch` also holds its kernels.
  const named = bundles.map(({ arch, home, candidates: places }) => {
    const programs = places.map((place) => candidates[place]);
    return { arch: { programs, toString: () => arch }, home, programs };
  });
  try {
    const kernel = await loadBest(device, named);
    kernel.destroy();
    kernel.arch.programs.forEach((trial) => (trial.isInUse = true));
    showDevice(described, kernel.arch, kernel.passedOver);
  } catch ({ message }) {
    showDevice(described, `nothing. ${message}`);
  }
}

// Throws what `work` does, or else the first error that it caused on the device.
async function watched(device, work) {
  device.pushErrorScope("validation");
  device.pushErrorScope("out-of-memory");
  const [{ value, reason }] = await Promise.allSettled([work()]);
  const [memory, validation] = [await device.popErrorScope(), await device.popErrorScope()];
  if (memory) throw failure("UnsupportedError", "The device ran out of memory.");
  if (reason ?? validation) throw reason ?? failure("DeviceError", validation.message);
  return value;
}

// Only a kernel that passes every check is timed. A shape that is too large is no fault of its own.
async function runTrial({ device, workloads }, trial, { checks, timings }) {
  const kernel = await watched(device, () => loadPrograms(device, [trial]));
  try {
    trial.checks = [];
    for (const check of checks) trial.checks.push(await watched(device, () => runCheck(device, kernel, check)));
    if (!trial.checks.every(({ ok }) => ok)) return { ok: false };
    const { arrays, sizes } = timings[trial.kind];
    workloads[trial.kind] ??= watched(device, () => uploadedAll(device, arrays));
    return await workloads[trial.kind]
      .then((buffers) => watched(device, () => runTiming(device, kernel, buffers, sizes)))
      .then((ms) => ({ ok: true, ms }), (error) => {
        if (error.name === "DeviceError" || error instanceof DOMException) throw error;
        return { ok: true, untimed: asSentence(error.message) };
      });
  } finally {
    kernel.destroy();
  }
}

// What fails because of a loss may be reported just before it.
async function outcomeOf(session, trial, data) {
  const running = runTrial(session, trial, data).catch(async ({ message }) => {
    await new Promise((resolve) => setTimeout(resolve, 100));
    return { ok: false, error: message };
  });
  const outcome = await Promise.race([running, session.lost]);
  return session.loss ? { ok: false, lostDevice: true, error: `The device was lost: ${session.loss}` } : outcome;
}

class Run {
  #data;
  #session;
  #waiting = [];
  #done = [];

  constructor(data, session) {
    [this.#data, this.#session] = [data, session];
  }

  // Bundled and default schedules run at once, and their neighbours when the visitor asks.
  async start() {
    const { candidates } = this.#data;
    for (const trial of candidates) trial.lacks = shortfalls(trial, this.#session.offer).join(", ");
    byId("cpu").hidden = !this.#session.isCpu;
    showStatus("running", "Compiling the module's kernels");
    await markInUse(this.#session, this.#data);
    offerSources(candidates.filter((trial) => trial.is_neighbour && trial.lacks), candidates);
    const first = candidates.filter((trial) => !trial.is_neighbour && !trial.lacks);
    await this.#run([...first.filter((trial) => trial.isInUse), ...first.filter((trial) => !trial.isInUse)]);
  }

  async #run(more = []) {
    const [data, waiting, done] = [this.#data, this.#waiting, this.#done];
    more.forEach((trial) => (trial.isQueued = true));
    waiting.push(...more);
    offerSources(more.filter((trial) => trial.is_neighbour), data.candidates);
    showButton("resume");
    byId("tune").disabled = byId("download").disabled = true;
    if (this.#session.loss && waiting.length) await this.#reopen();
    for (const total = waiting.length; waiting.length && !this.#session.loss;) {
      const number = total - waiting.length;
      const text = `Checking and timing kernel ${number + 1} of ${total}`;
      showStatus("running", text, "Keep this tab in front, and the GPU otherwise idle.");
      byId("gain").textContent = `${text}. The result can be downloaded once all have run.`;
      byId("progress").value = number / total;
      showTables(data.candidates, data.timings);
      done.push(Object.assign(waiting[0], await outcomeOf(this.#session, waiting[0], data)));
      waiting.shift();
    }
    showTables(data.candidates, data.timings);
    select(done.find((trial) => !trial.ok) ?? done.findLast((trial) => trial.isInUse), false);
    if (waiting.length) this.#pause();
    else this.#finish();
  }

  async #reopen() {
    showStatus("running", "Opening the device again");
    const session = await openSession().catch(() => null);
    // Times from two adapters could not be compared.
    if (session?.described.name === this.#session.described.name) this.#session = session;
    else this.#session.loss = "The browser did not give it back. If that lasts, restart the browser.";
  }

  #pause() {
    const passed = this.#done.filter((trial) => trial.ok).length;
    const tally = `So far ${passed} of ${counted(this.#done.length, "kernel")} passed, as shown below.`;
    showStatus("stopped", "The device was lost", `${asSentence(this.#session.loss)} ${tally}`, [
      "The kernel that was running counts as failed, and a result will not pick it.",
      "If the device is lost each time, emit the page with a smaller --q-len or --kv-len.",
    ]);
    byId("gain").textContent = "The result can be downloaded once the run is complete.";
    showButton("resume", `Go on with ${counted(this.#waiting.length, "more kernel")}`, () => this.#run().catch(showFault));
  }

  #finish() {
    const [data, done] = [this.#data, this.#done];
    showVerdict(done, data, this.#session);
    const isUntimed = ({ kind }) => done.some((trial) => trial.kind === kind && trial.untimed);
    const rivals = data.candidates.filter((trial) => !trial.isQueued && !trial.lacks && !isUntimed(trial));
    const offer = rivals.length && `Try ${counted(rivals.length, "more schedule")}`;
    showButton("tune", offer, () => this.#run(rivals).catch(showFault));
    byId("download").onclick = () => download(resultOf(data, this.#session, done));
    byId("tune").disabled = byId("download").disabled = false;
    byId("tuning").hidden = !done.length;
  }
}

function showFault({ message }) {
  showStatus("stopped", "The kernels could not be checked", message,
    ["Reload the page to try again, or open it in another browser."]);
}

const data = JSON.parse(byId("data").textContent);
data.candidates.forEach((trial, index) => (trial.index = index));
showSpec(data);
offerSources(data.candidates.filter((trial) => !trial.is_neighbour), data.candidates);
select(data.candidates[data.bundles[0].candidates.at(-1)], false);
byId("copy").onclick = copySource;
showMask(data.mask);
openSession().then((session) => (session ? new Run(data, session).start() : showNoWebGpu())).catch(showFault);
