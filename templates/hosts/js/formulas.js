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

function firstUnknown(given, known) {
  for (const name of Object.keys(given)) if (!known.includes(name) && given[name] != null) return name;
}

function demandKnown(what, given, known, taker = "kernel") {
  const name = firstUnknown(given, known);
  demand(name === undefined, () =>
    `This ${taker} takes no ${what} ${shown(name)}. It takes: ${known.join(", ")}.`);
}

const sum = (terms) => terms.reduce((a, b) => a + b, 0);
const product = (factors) => factors.reduce((a, b) => a * b, 1);
const roundUp = (size, step) => Math.ceil(size / step) * step;
const isCount = (value) => Number.isSafeInteger(value) && value >= 0;

// A zero divisor gives 0, so that it is a precondition that names the fault.
const OPERATIONS = {
  "+": (a, b) => a + b,
  "-": (a, b) => Math.max(a - b, 0),
  "*": (a, b) => a * b,
  "//": (a, b) => b && Math.floor(a / b),
  "%": (a, b) => b && a % b,
  "<=": (a, b) => Number(a <= b),
  "==": (a, b) => Number(a === b),
  ceil_div: (a, b) => b && Math.ceil(a / b),
  min: Math.min,
  max: Math.max,
};

function evaluate(formula, values) {
  if (typeof formula === "number") return formula;
  if (typeof formula === "string") return values[formula];
  let value = evaluate(formula[1], values);
  if (formula[0] === "if") return evaluate(formula[value ? 2 : 3], values);
  const operation = OPERATIONS[formula[0]];
  for (let i = 2; i < formula.length; i++) value = operation(value, evaluate(formula[i], values));
  return value;
}

function evaluateAll(formulas, values) {
  return formulas.map((formula) => evaluate(formula, values));
}

function evaluateInOrder(formulas, values) {
  for (const name in formulas) values[name] = evaluate(formulas[name], values);
  return values;
}
