// ---- The tables of results. Rows are updated in place, so that a run disturbs no visitor. ----

const TITLES = { prefill: "Prefill", decode: "Decode" };

function outcomeCell({ lacks, error, checks, ok, lostDevice }) {
  if (lacks) return element("td", "outcome quiet", `needs ${lacks}`);
  if (error) return element("td", "outcome bad", lostDevice ? "✗ device lost" : "✗ did not run");
  if (ok === undefined) return element("td", "outcome quiet", "not run yet");
  const worst = `${percent(Math.max(...checks.map(({ share }) => share)))} of tolerance`;
  const fault = checks.every(({ share }) => share <= 1) ? "a repeat differed" : `wrong: ${worst}`;
  return element("td", ok ? "outcome good" : "outcome bad", ok ? `✓ ${worst}` : `✗ ${fault}`);
}

function newRow(trial) {
  const row = Object.assign(element("tr"), { tabIndex: 0 });
  row.onclick = () => {
    select(trial, true);
    byId("kernel").scrollIntoView();
  };
  row.onkeydown = ({ key }) => key === "Enter" && row.click();
  return row;
}

// `timed` are the trials that have a time, fastest first.
function updatedRow(trial, timed) {
  const [best] = timed;
  const bar = trial.ms && element("span", "bar");
  if (bar) bar.style.width = `${(100 * best.ms) / trial.ms}%`;
  const tags = [trial.isInUse && "in use", trial === best && timed.length > 1 && "fastest"].filter(Boolean);
  trial.row ??= newRow(trial);
  trial.row.replaceChildren(
    element("td", "kernel", element("b", "", trial.label), ` ${trial.manifest.schedule.family} `,
      ...tags.map((tag) => element("span", "tag", tag))),
    element("td", "schedule quiet", scheduleText(trial)),
    outcomeCell(trial),
    element("td", "time", trial.ms && `${count(Number(trial.ms.toPrecision(3)))}\u00a0ms`),
    element("td", "speed", bar));
  return trial.row;
}

function newTable(...titles) {
  const heads = titles.map((title) => element("th", title.toLowerCase(), title));
  return element("table", "", element("thead", "", element("tr", "", ...heads)), element("tbody"));
}

function fillTable(table, trials) {
  const timed = trials.filter((trial) => trial.ms);
  const focused = document.activeElement;
  const rows = trials.map((trial) => updatedRow(trial, timed));
  const [body] = table.tBodies;
  rows.forEach((row, i) => body.rows[i] === row || body.insertBefore(row, body.rows[i] ?? null));
  if (rows.includes(focused)) focused.focus({ preventScroll: true });
}

function newSection(kind, trials) {
  const lacking = trials.filter((trial) => trial.lacks);
  const others = newTable("Kernel", "Schedule", "Why not");
  fillTable(others, lacking);
  const section = element("section", "",
    element("h2", "", TITLES[kind]),
    element("p", "quiet shape"),
    element("p", "notice"),
    newTable("Kernel", "Schedule", "Against the oracle", "Time", "Speed"),
    lacking.length && element("details", "",
      element("summary", "", `${lacking.length} more that this device cannot run`), others));
  byId("tables").append(Object.assign(section, { id: kind }));
  return section;
}

function showTables(trials, timings) {
  for (const [kind, { shape }] of Object.entries(timings)) {
    const all = trials.filter((trial) => trial.kind === kind);
    const section = byId(kind) ?? newSection(kind, all);
    const ranked = all.filter((trial) => trial.isQueued).sort((a, b) => (a.ms ?? 1e9) - (b.ms ?? 1e9));
    const sizes = Object.entries(shape).map(([name, size]) => `${name}\u00a0${count(size)}`).join(", ");
    const obstacle = all.find((trial) => trial.untimed)?.untimed;
    section.querySelector(".shape").textContent =
      `${obstacle ? "" : `Timed at ${sizes}. `}Choose a kernel to see its checks and source.`;
    showNotice(section.querySelector(".notice"), obstacle &&
      `Not timed at ${sizes}. ${obstacle} Emit the page with a smaller --batch, --heads, --q-len or --kv-len.`);
    fillTable(section.querySelector("table"), ranked);
  }
  showSelection();
}
