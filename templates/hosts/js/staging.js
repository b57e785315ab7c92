// ---- Arrays that share a buffer ----

// WebGPU lets no pass both read and write one buffer, or write through two bindings that overlap.
function clash(written, other) {
  if (written === other || written.slot !== other.slot) return false;
  const precedes = (a, b) => a.offset + a.bytes <= b.offset;
  return !other.isWritten || !(precedes(written, other) || precedes(other, written));
}

// The views that have to leave their buffer: of each clash, the side with fewer bytes.
function viewsToStage(manifest, views) {
  const staged = new Set();
  for (const { bindings } of passesOf(manifest)) {
    const bound = bindings
      .map((binding) => binding.arrays && boundView(binding, views))
      .filter((view) => view?.bytes && view.slot !== undefined);
    for (const written of bound) {
      if (!written.isWritten || staged.has(written)) continue;
      const others = bound.filter((other) => !staged.has(other) && clash(written, other));
      const isSmaller = written.bytes < sum(others.map((other) => other.bytes));
      for (const view of isSmaller ? [written] : others) staged.add(view);
    }
  }
  return staged;
}

// Puts scratch in their place in `views`, and gives the copies to run before and after the passes.
function stagingSteps(memory, program, views) {
  const [before, after] = [[], []];
  for (const view of viewsToStage(program.manifest, views)) {
    const copy = { ...view, ...memory.scratch(`the copy of ${view.name}`, view.bytes), name: view.name };
    views.set(view.name, copy);
    if (!view.isReplaced) before.push(...wordSteps(memory, program.copy, copy, view));
    if (view.isWritten) after.push(...wordSteps(memory, program.copy, view, copy));
  }
  return { before, after };
}
