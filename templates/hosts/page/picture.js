// ---- The mask's picture ----

// Skipped, partial and full tiles, with the colours of their pairs.
const TILE_KINDS = [
  { hidden: [255, 255, 255], visible: [0, 0, 0], that: "is skipped" },
  { hidden: [253, 230, 190], visible: [225, 130, 20], that: "tests each pair" },
  { hidden: [190, 215, 240], visible: [35, 100, 175], that: "needs no test" },
];
const GRID_COLOUR = "#8884";
const GRID_SWATCH = "linear-gradient(#888 0 0) center / 2px 100% no-repeat";

// `share` is that of visible pairs, out of 255.
function shadeOf(kind, share) {
  const { hidden, visible } = TILE_KINDS[kind];
  return hidden.map((value, channel) => value + ((visible[channel] - value) * share) / 255);
}

function legendLine(background, text) {
  const swatch = element("i");
  swatch.style.background = background;
  return element("li", "", swatch, text);
}

// Only the colours that the picture has.
function legendOf(kinds, shares) {
  const rgb = (kind, share) => `rgb(${shadeOf(kind, share)})`;
  return [2, 1, 0].flatMap((kind) => {
    const found = [...new Set(shares.filter((_, i) => kinds[i] === kind))];
    const where = `in a tile that ${TILE_KINDS[kind].that}`;
    return [
      found.some((share) => share > 0) && legendLine(rgb(kind, 255), `Visible, ${where}`),
      found.some((share) => share < 255) && legendLine(rgb(kind, 0), `Hidden, ${where}`),
      found.some((share) => share % 255) && legendLine(rgb(kind, 128), "Some of each, too close to draw apart"),
    ].filter(Boolean);
  });
}

function maskCaveat({ shortened_from: asked, stand_ins: standIns, random_tables: tables }) {
  return [
    asked && `Shortened from ${asked.map(count).join(" × ")}, to keep the page small.`,
    standIns.length && `A placeholder: each call brings its own ${standIns.join(", ")}, drawn here as hiding nothing.`,
    tables.length && `A placeholder: ${tables.join(" and ")} held random values. Give your own with --inputs.`,
  ].filter(Boolean).join(" ");
}

async function showMask(mask) {
  const { lengths, family, tile, cells: [rows, columns], visible, tiles } = mask;
  const shares = new Uint8Array(await unpacked(mask.shares));
  const kinds = new Uint8Array(await unpacked(mask.kinds));
  const picture = new ImageData(columns, rows);
  kinds.forEach((kind, i) => picture.data.set([...shadeOf(kind, shares[i]), 255], 4 * i));
  const canvas = byId("mask");
  canvas.height = Math.max(48, Math.min(canvas.width, (canvas.width * lengths[0]) / lengths[1]));
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: false });
  context.drawImage(await createImageBitmap(picture), 0, 0, canvas.width, canvas.height);
  context.fillStyle = GRID_COLOUR;
  const [down, across] = [canvas.height, canvas.width].map((size, i) => (size * tile[i]) / lengths[i]);
  const edges = (step, size) =>
    Array.from({ length: Math.min(down, across) < 12 ? 0 : Math.ceil(size / step) - 1 }, (_, i) => (i + 1) * step);
  const [ys, xs] = [edges(down, canvas.height), edges(across, canvas.width)];
  ys.forEach((y) => context.fillRect(0, y, canvas.width, 2));
  xs.forEach((x) => context.fillRect(x, 0, 2, canvas.height));

  byId("mask-caption").textContent =
    `${count(lengths[0])} ${lengths[0] === 1 ? "query" : "queries"} down, ${counted(lengths[1], "key")} across. ` +
    `${(100 * visible).toFixed(1)}% of the pairs are visible. Of its tiles of ${tile.join("\u00a0×\u00a0")}, the ${family} ` +
    `kernel skips ${count(tiles.skipped)}, tests ${count(tiles.partial)} and takes ${count(tiles.full)} whole.`;
  showNotice(byId("mask-caveat"), maskCaveat(mask));
  byId("mask-legend").append(...legendOf(kinds, shares));
  if (ys.length + xs.length) byId("mask-legend").append(legendLine(GRID_SWATCH, "The edge of a tile"));
}
