// ---- The mask's picture ----

// For skipped, partial and full tiles: the colour and meaning of hidden pairs, and of visible ones.
const SHADES = [
  [[[255, 255, 255], "Hidden, in a tile that is skipped"], [[0, 0, 0], "Visible, in a tile that is skipped"]],
  [[[253, 230, 190], "Hidden, in a tile that tests each pair"], [[225, 130, 20], "Visible, in a tile that tests each pair"]],
  [[[190, 215, 240], "Hidden, in a tile that needs no test"], [[35, 100, 175], "Visible, in a tile that needs no test"]],
];
const GRID_COLOUR = "#8884";

// `share` is that of visible pairs, out of 255.
function shadeOf(kind, share) {
  const [[hidden], [visible]] = SHADES[kind];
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
    return [
      found.some((share) => share > 0) && legendLine(rgb(kind, 255), SHADES[kind][1][1]),
      found.some((share) => share < 255) && legendLine(rgb(kind, 0), SHADES[kind][0][1]),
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
  const edges = (step, size) => (step < 12 ? [] : Array.from({ length: Math.ceil(size / step) - 1 }, (_, i) => (i + 1) * step));
  const [ys, xs] = [edges(down, canvas.height), edges(across, canvas.width)];
  ys.forEach((y) => context.fillRect(0, y, canvas.width, 2));
  xs.forEach((x) => context.fillRect(x, 0, 2, canvas.height));

  byId("mask-caption").textContent =
    `${count(lengths[0])} ${lengths[0] === 1 ? "query" : "queries"} down, ${counted(lengths[1], "key")} across. ` +
    `${(100 * visible).toFixed(1)}% of the pairs are visible. Of its tiles of ${tile.join("\u00a0×\u00a0")}, the ${family} ` +
    `kernel skips ${count(tiles.skipped)}, tests ${count(tiles.partial)} and takes ${count(tiles.full)} whole.`;
  const caveat = maskCaveat(mask);
  Object.assign(byId("mask-caveat"), { hidden: !caveat, textContent: caveat });
  const grid = ys.length + xs.length ? [legendLine(`linear-gradient(#888 0 0) center / 2px 100% no-repeat`, "The edge of a tile")] : [];
  byId("mask-legend").append(...legendOf(kinds, shares), ...grid);
}
