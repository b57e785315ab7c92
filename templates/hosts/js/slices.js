// ---- Slices: the pieces in which a large call runs ----

const WINDOW_ALIGNMENT = 256;

function bytesOf({ shape, dtype }, values) {
  return roundUp(product(evaluateAll(shape, values)) * ITEM_BYTES[dtype], 4);
}

function needsSlices(manifest, values, views) {
  const sizes = manifest.arrays.map((entry) => views.get(entry.name)?.bytes ?? bytesOf(entry, values));
  return Math.max(...sizes) > values.max_binding_bytes ||
    evaluate(manifest.work, values) > values.max_work;
}

// The part of `view` that a slice binds. Sets the parameter that says where it starts.
function windowOf(view, { first, count }, values) {
  const itemBytes = ITEM_BYTES[view.dtype];
  const start = view.lead + evaluate(first, values) * itemBytes;
  const length = evaluate(count, values) * itemBytes;
  const skipped = start - (start % WINDOW_ALIGNMENT);
  values[`${view.name}_base`] = (skipped - view.lead) / itemBytes;
  const end = Math.min(roundUp(start + length, 16), view.bytes);
  return { ...view, offset: view.offset + skipped, bytes: Math.max(end - skipped, 0) };
}

function slicesOf({ derived, slices }, given, views) {
  const whole = evaluateInOrder(slices.derived, { ...given });
  const rest = Object.fromEntries(Object.entries(derived).filter(([name]) => !(name in slices.each)));
  return Array.from({ length: evaluate(slices.count, whole) }, (_, slice) => {
    const values = evaluateInOrder(rest, evaluateInOrder(slices.each, { ...whole, slice }));
    const windows = Object.entries(slices.windows).map(([name, window]) =>
      [name, windowOf(views.get(name), window, values)]);
    return { values, windows, redirects: slices.redirects.filter(({ when }) => evaluate(when, values)) };
  });
}
