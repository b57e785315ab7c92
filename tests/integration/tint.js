// Reads {name: WGSL source} on stdin, and prints {name: [Tint's messages]}. Needs no driver.
import { readFileSync, writeFileSync } from "node:fs";
import { create } from "webgpu";

const gpu = create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);
const adapter = await gpu.requestAdapter();
const requiredFeatures = ["shader-f16", "subgroups", "chromium-experimental-subgroup-matrix"];
const device = await adapter.requestDevice({ requiredFeatures });

const results = {};
for (const [name, code] of Object.entries(JSON.parse(readFileSync(0, "utf8")))) {
  device.pushErrorScope("validation");
  const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
  await device.popErrorScope();
  results[name] = messages.map((m) => `${m.type} on line ${m.lineNum}: ${m.message}`);
}
writeFileSync(1, JSON.stringify(results));
// Dawn keeps the event loop alive for as long as `gpu` exists.
process.exit(gpu ? 0 : 1);
