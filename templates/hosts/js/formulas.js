// ---- Errors and formulas ----

// `kind` is "InputError", "UnsupportedError" or "DeviceError".
function failure(kind, message) {
  return Object.assign(new Error(message), { name: kind });
}

function demand(holds, message, kind = "InputError") {
  if (!holds) throw failure(kind, message());
}

function shown(value) {
  if (Array.isArray(value)) return `[${value.map(shown).join(", ")}]`;
  return typeof value === "string" ? JSON.stringify(value) : String(value);
}

function demandKnown(what, given, known) {
  for (const [name, value] of Object.entries(given)) {
    demand(value == null || known.includes(name), () =>
      `This kernel takes no ${what} ${shown(name)}. It takes: ${known.join(", ")}.`);
  }
}

const sum = (terms) => terms.reduce((a, b) => a + b, 0);
const product = (factors) => factors.reduce((a, b) => a * b, 1);
const roundUp = (size, step) => Math.ceil(size / step) * step;
const isCount = (value) => Number.isSafeInteger(value) && value >= 0;

// A zero divisor gives 0, so that it is a precondition that names the fault.
const OPERATIONS = {
  "+": sum,
  "-": ([a, b]) => Math.max(a - b, 0),
  "*": product,
  "//": ([a, b]) => b && Math.floor(a / b),
  "%": ([a, b]) => b && a % b,
  "<=": ([a, b]) => Number(a <= b),
  "==": ([a, b]) => Number(a === b),
  ceil_div: ([a, b]) => b && Math.ceil(a / b),
  min: (operands) => Math.min(...operands),
  max: (operands) => Math.max(...operands),
  if: ([condition, a, b]) => (condition ? a : b),
};

function evaluate(formula, values) {
  if (typeof formula === "number") return formula;
  if (typeof formula === "string") return values[formula];
  return OPERATIONS[formula[0]](evaluateAll(formula.slice(1), values));
}

function evaluateAll(formulas, values) {
  return formulas.map((formula) => evaluate(formula, values));
}

function evaluateInOrder(formulas, values) {
  for (const [name, formula] of Object.entries(formulas)) values[name] = evaluate(formula, values);
  return values;
}
