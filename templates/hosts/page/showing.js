// ---- Showing. Every string becomes a text node, never markup. ----

const byId = (id) => document.getElementById(id);
const percent = (share) => (share === Infinity ? "∞" : `${Math.ceil(100 * share)}%`);
const count = (number) => number.toLocaleString("en");

const KNOBS = ["tile_q", "tile_kv", "threads", "lanes", "k_rotation"];
const KEYWORDS = /\b(?:alias|break|const|continue|else|enable|fn|for|if|let|loop|return|struct|var|while)\b/;
// For skipped, partial and full tiles: the colour of hidden pairs, and of visible ones.
const HIDDEN_COLOURS = [[255, 255, 255], [253, 230, 190], [190, 215, 240]];
const VISIBLE_COLOURS = [[0, 0, 0], [225, 130, 20], [35, 100, 175]];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), className && { className });
  made.append(...children.filter(Boolean));
  return made;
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

function showStatus(state, verdict, detail = "") {
  document.body.dataset.state = state;
  byId("verdict").textContent = verdict;
  byId("detail").textContent = detail;
}

function showDevice({ name, arch }, inUse) {
  const facts = {
    Adapter: name,
    "The module picks": inUse ?? "nothing",
    Features: arch.features.join(", ") || "none",
    Subgroups: arch.subgroup_size ? `${arch.subgroup_size} lanes` : "none",
    "Workgroup memory": `${arch.shared_bytes / 1024} KiB`,
    "Workgroup size": `up to ${count(arch.max_threads)}`,
    "Storage buffers": `${arch.storage_buffers}`,
  };
  byId("device").replaceChildren(...Object.entries(facts).flatMap(([term, value]) =>
    [element("dt", "", term), element("dd", "", value)]));
}

function outcomeCell({ lacks, error, checks, ok }) {
  if (lacks) return element("td", "lacking", `needs ${lacks}`);
  if (error) return element("td", "bad", "✗ did not run");
  if (!checks) return element("td", "quiet", "…");
  const worst = `${percent(Math.max(...checks.map(({ share }) => share)))} of tolerance`;
  return element("td", ok ? "good" : "bad", ok ? `✓ ${worst}` : `✗ wrong: ${worst}`);
}

function trialRow(trial, knobs, best) {
  const { schedule } = trial.manifest;
  const bar = trial.ms && element("span", "bar");
  if (bar) bar.style.width = `${(6 * best.ms) / trial.ms}rem`;
  const tags = [trial.isInUse && "in use", trial === best && "fastest"].filter(Boolean);
  const row = element("tr", trial.lacks ? "lacking" : "",
    element("td", "", trial.label),
    element("td", "", schedule.family),
    ...knobs.map((knob) => element("td", "number", `${schedule[knob] ?? ""}`)),
    outcomeCell(trial),
    element("td", "number", trial.ms && `${Number(trial.ms.toPrecision(3))}`),
    element("td", "", bar, ...tags.map((tag) => element("span", "tag", tag))));
  row.tabIndex = 0;
  row.onclick = row.onfocus = () => {
    document.querySelectorAll("tbody tr").forEach((other) => (other.ariaCurrent = other === row));
    showTrial(trial);
  };
  return row;
}

function trialTable(trials, best) {
  const knobs = KNOBS.filter((knob) => trials.some(({ manifest }) => knob in manifest.schedule));
  const heads = ["arch", "family", ...knobs, "against the oracle", "ms", "speed"].map((title) =>
    element("th", [...knobs, "ms"].includes(title) ? "number" : "", title));
  const rows = trials.map((trial) => trialRow(trial, knobs, best));
  return element("div", "scroll", element("table", "",
    element("thead", "", element("tr", "", ...heads)), element("tbody", "", ...rows)));
}

function showTables(trials, timings) {
  byId("tables").replaceChildren(...Object.entries(timings).map(([kind, { shape }]) => {
    const all = trials.filter((trial) => trial.kind === kind);
    const lacking = all.filter((trial) => trial.lacks);
    const ranked = all.filter((trial) => trial.isListed).sort((a, b) => (a.ms ?? 1e9) - (b.ms ?? 1e9));
    const sizes = Object.entries(shape).map(([name, size]) => `${name} ${count(size)}`);
    return element("section", "",
      element("h2", "", kind === "decode" ? "Decode" : "Prefill"),
      element("p", "quiet", `Timed at ${sizes.join(", ")}.`),
      trialTable(ranked, ranked.find((trial) => trial.ms)),
      lacking.length && element("details", "",
        element("summary", "", `${lacking.length} more that this device cannot run`),
        trialTable(lacking)));
  }));
}

function showTrial({ label, manifest, source, checks = [], error }) {
  byId("source-title").textContent = `Source: ${manifest.schedule.family}, for ${label}`;
  const lines = checks.map(({ name, share, repeatable, ok }) => element("li", ok ? "" : "bad",
    `${ok ? "✓" : "✗"} ${name}: ${percent(share)} of tolerance`,
    !repeatable && ", and a repeat differed"));
  byId("checks").replaceChildren(...lines, ...(error ? [element("li", "bad", error)] : []));
  const parts = source.split(new RegExp(`(//.*|${KEYWORDS.source})`));
  byId("source").replaceChildren(...parts.map((part, i) =>
    (i % 2 ? element("span", part.startsWith("//") ? "quiet" : "keyword", part) : part)));
}

async function showMask({ lengths, family, tile, cells: [rows, columns], visible, tiles, ...packed }) {
  const shares = new Uint8Array(await unpacked(packed.shares));
  const kinds = new Uint8Array(await unpacked(packed.kinds));
  const picture = new ImageData(columns, rows);
  kinds.forEach((kind, i) => {
    const colour = HIDDEN_COLOURS[kind].map((hidden, channel) =>
      hidden + ((VISIBLE_COLOURS[kind][channel] - hidden) * shares[i]) / 255);
    picture.data.set([...colour, 255], 4 * i);
  });
  const canvas = byId("mask");
  canvas.height = Math.max(48, Math.min(canvas.width, (canvas.width * lengths[0]) / lengths[1]));
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: false });
  context.drawImage(await createImageBitmap(picture), 0, 0, canvas.width, canvas.height);
  context.fillStyle = "#8884";
  const [down, across] = [canvas.height, canvas.width].map((size, i) => (size * tile[i]) / lengths[i]);
  for (let y = down; down >= 12 && y < canvas.height; y += down) context.fillRect(0, y, canvas.width, 2);
  for (let x = across; across >= 12 && x < canvas.width; x += across) context.fillRect(x, 0, 2, canvas.height);

  byId("mask-caption").textContent = `${count(lengths[0])} queries down, ${count(lengths[1])} keys ` +
    `across, in the ${family} kernel's tiles of ${tile.join(" × ")}. ` +
    `${(100 * visible).toFixed(1)}% of the pairs are visible.`;
  byId("mask-legend").append(...Object.entries(tiles).map(([kind, number], i) => {
    const swatch = element("i");
    swatch.style.background = `rgb(${i ? VISIBLE_COLOURS[i] : HIDDEN_COLOURS[i]})`;
    return element("li", "", swatch, `${count(number)} ${kind}`);
  }));
}
