// ---- Kernels, and the choice among them ----

class Kernel {
  #memory;
  #programs;

  constructor(device, programs) {
    this.#memory = new Memory(device);
    this.#programs = programs;
  }

  encode(encoder, arrays, sizes) {
    demand(encoder?.beginComputePass || encoder?.dispatchWorkgroups, () =>
      `Pass a GPUCommandEncoder or a GPUComputePassEncoder first; found ${shown(encoder)}.`);
    this.#record(encoder, stepsOf(this.#memory, this.#programs, arrays, sizes).flat());
  }

  submit(arrays, sizes) {
    const { device } = this.#memory;
    for (const steps of stepsOf(this.#memory, this.#programs, arrays, sizes)) {
      const encoder = device.createCommandEncoder();
      this.#record(encoder, steps);
      device.queue.submit([encoder.finish()]);
    }
  }

  #record(encoder, steps) {
    const pass = encoder.beginComputePass?.({ label: "attngen" }) ?? encoder;
    for (const step of steps) dispatch(this.#memory.device, pass, step);
    if (pass !== encoder) pass.end();
  }

  destroy() {
    this.#memory.destroy();
  }
}

async function loadPrograms(device, programs) {
  const offer = await offerOf(device);
  const lacks = [...new Set(programs.flatMap((program) => shortfalls(program, offer)))];
  demand(!lacks.length, () => `needs ${lacks.join(" and ")}`, "UnsupportedError");
  return new Kernel(device, await Promise.all(programs.map((p) => compileProgram(device, p))));
}

// Those that were tuned on this kind of device go first.
function inOrderFor(device, bundles) {
  const { vendor, architecture } = device.adapterInfo ?? {};
  const isHome = ({ home }) => home && home.vendor === vendor && home.architecture === architecture;
  return [...bundles.filter(isHome), ...bundles.filter((bundle) => !isHome(bundle))];
}

async function loadBest(device, bundles) {
  const passedOver = [];
  for (const { arch, programs } of inOrderFor(device, bundles)) {
    try {
      return Object.assign(await loadPrograms(device, programs), { arch, passedOver });
    } catch (error) {
      passedOver.push({ arch, reason: error.message });
    }
  }
  const reasons = passedOver.map(({ arch, reason }) => `\n  ${arch}: ${reason}`).join("");
  throw failure("UnsupportedError",
    `No bundled kernel runs on this device. Request it with deviceDescriptor(adapter).${reasons}`);
}
