// ---- Kernels, and the choice among them ----

class Kernel {
  #calls;

  constructor(device, programs) {
    this.#calls = new Calls(device, programs);
  }

  prepare(arrays, sizes) {
    return this.#calls.prepared(arrays, sizes);
  }

  encode(encoder, arrays, sizes) {
    this.prepare(arrays, sizes).encode(encoder);
  }

  submit(arrays, sizes) {
    this.prepare(arrays, sizes).submit();
  }

  destroy() {
    this.#calls.destroy();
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

async function loadChosen(device, bundles, options) {
  demand(device?.createShaderModule, () => `load takes a GPUDevice; found ${shown(device)}.`);
  demandKnown("option", options, ["arch"]);
  const chosen = bundles.filter(({ arch }) => arch === (options.arch ?? arch));
  demand(chosen.length, () =>
    `arch must be one of ${shown(bundles.map(({ arch }) => arch))}; found ${shown(options.arch)}.`);
  await offerOf(device);
  return loadBest(device, chosen);
}

function featuresOf(bundles) {
  return bundles.flatMap(({ programs }) => programs.flatMap((p) => p.manifest.requires.features));
}
