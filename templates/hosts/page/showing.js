// ---- Showing. Every string becomes a text node, never markup. ----

const byId = (id) => document.getElementById(id);
const percent = (share) => (share === Infinity ? "∞" : `${Math.ceil(100 * share)}%`);
const count = (number) => number.toLocaleString("en");
const asSentence = (text) => text.replace(/\.?$/, ".");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

const KEYWORDS = /\b(?:alias|break|const|continue|else|enable|fn|for|if|let|loop|return|struct|var|while)\b/;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), className && { className });
  made.append(...children.filter(Boolean));
  return made;
}

// Command-line flags become code, which no line break divides.
function withFlags(text) {
  return text.split(/(--[\w=-]+)/).map((part, i) => (i % 2 ? element("code", "", part) : part));
}

function showNotice(notice, text) {
  notice.hidden = !text;
  notice.replaceChildren(...withFlags(text || ""));
}

function showSpec({ name, spec }) {
  document.title = `${name} · attngen`;
  byId("name").textContent = name;
  const traits = [
    spec.dtype,
    spec.layout,
    `head_dim ${spec.head_dim}`,
    spec.v_head_dim !== spec.head_dim && `v_head_dim ${spec.v_head_dim}`,
    spec.q_heads_per_kv > 1 && `${spec.q_heads_per_kv} query heads to a KV head`,
    spec.window && `window ${spec.window.map((side) => side ?? "∞").join(", ")}`,
    spec.softcap && `softcap ${spec.softcap}`,
    spec.rope && `${spec.rope.style} RoPE`,
    ...["causal", "sinks", "mask_mod", "score_mod"].filter((key) => spec[key]),
    ...spec.takes,
    ...Object.keys(spec.inputs),
  ];
  byId("spec").append(...traits.filter(Boolean).map((trait) => element("li", "", trait)));
}

function showStatus(state, verdict, detail = "", advice = []) {
  document.body.dataset.state = state;
  byId("verdict").textContent = verdict;
  byId("detail").textContent = detail;
  byId("advice").replaceChildren(...advice.map((step) => element("li", "", ...withFlags(step))));
}

function showButton(id, text, onclick) {
  Object.assign(byId(id), { hidden: !text, textContent: text || "", onclick });
}

// `passedOver` is the module's own account of each better bundle.
function showDevice({ name, arch }, picked, passedOver = []) {
  const facts = [
    ["Adapter", name],
    ["The module picks", `${picked}`],
    ...passedOver.map(({ arch, reason }) => [`Not ${arch}`, reason.split("\n")[0]]),
    ["Features", arch.features.join(", ") || "none"],
    ["Subgroups", arch.subgroup_size ? `${arch.subgroup_size} lanes` : "none"],
    ["Workgroup memory", `${arch.shared_bytes / 1024} KiB`],
    ["Workgroup size", `up to ${count(arch.max_threads)}`],
    ["Storage buffers", `${arch.storage_buffers}`],
  ];
  byId("about-device").hidden = false;
  byId("device").replaceChildren(...facts.flatMap(([term, value]) =>
    [element("dt", "", term), element("dd", "", value)]));
}

function scheduleText({ manifest: { schedule }, arch: { registers } }) {
  const { tile_q: rows, tile_kv: keys, threads, lanes, k_rotation: rotation } = schedule;
  return [
    `tile ${rows}\u00a0×\u00a0${keys}`,
    `${threads}\u00a0threads`,
    lanes && counted(lanes, "lane").replace(" ", "\u00a0"),
    registers && `register\u00a0budget\u00a0${registers}`,
    rotation && `RoPE\u00a0${rotation}`,
  ].filter(Boolean).join(", ");
}

// The kernel whose checks and source are shown. Once the visitor has chosen one, it stays.
const selection = { trial: null, isVisitors: false };

function select(trial, isVisitors) {
  if (!trial || (selection.isVisitors && !isVisitors)) return;
  if (trial !== selection.trial) showSource(trial.source);
  Object.assign(selection, { trial, isVisitors });
  showSelection();
}

function showSelection() {
  const { trial } = selection;
  const { checks = [], error } = trial;
  const lines = checks.map(({ name, share, repeatable, ok }) => element("li", ok ? "" : "bad",
    `${ok ? "✓" : "✗"} ${name}: ${percent(share)} of tolerance`,
    !repeatable && ", and a repeat differed"));
  byId("checks").replaceChildren(...lines, ...(error ? [element("li", "bad error", error)] : []));
  byId("choice").value = trial.index;
  document.querySelectorAll("tbody tr").forEach((row) => (row.ariaCurrent = row === trial.row));
}

function showSource(source) {
  const parts = source.split(new RegExp(`(//.*|${KEYWORDS.source})`));
  byId("source").replaceChildren(...parts.map((part, i) =>
    (i % 2 ? element("span", part.startsWith("//") ? "quiet" : "keyword", part) : part)));
  byId("source").scrollTo(0, 0);
  byId("copy").textContent = "Copy";
}

// Adds `offered` to the menu of kernels.
function offerSources(offered, trials) {
  byId("choice").append(...offered.map((trial) =>
    new Option(`${trial.kind}, ${trial.label}: ${scheduleText(trial)}`, trial.index)));
  byId("choice").onchange = ({ target }) => select(trials[target.value], true);
}

// Only a secure context has a clipboard.
async function copySource() {
  select(selection.trial, true);
  try {
    await navigator.clipboard.writeText(selection.trial.source);
    byId("copy").textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(byId("source"));
    byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}
