"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const cell = Math.ceil(560 / data.side);
const cosines = Float32Array.from({ length: 256 }, (_, level) => level / 127.5 - 1);
const attentionValues = Float32Array.from({ length: 256 }, (_, level) =>
  level ? 2 ** ((level - 255) / data.levelsPerOctave) : 0);
let image, patch, patchCount, stride, isPinned = false; // stride: the grid width in patches

async function unpackLevels(text) {
  const packed = await fetch("data:application/octet-stream;base64," + text);
  const stream = packed.body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function loadImage() {
  const index = byId("image").selectedIndex, entry = data.images[index];
  const thumbnail = new Image();
  thumbnail.src = entry.url;
  await thumbnail.decode();
  const loaded = { thumbnail, similarity: await unpackLevels(entry.similarity), attention: {} };
  for (const source of data.sources) {
    loaded.attention[source] = await unpackLevels(entry.attention[source] ?? data.blurs[entry.grid]);
  }
  if (index !== byId("image").selectedIndex) return; // the selection changed while loading
  const [width, height] = entry.size.map((n) => (n * data.side * cell) / Math.max(...entry.size));
  image = { ...loaded, width, height, columns: Math.ceil(width / cell), rows: Math.ceil(height / cell) };
  for (const canvas of document.querySelectorAll("canvas")) {
    Object.assign(canvas, { width: Math.ceil(width), height: Math.ceil(height) });
  }
  stride = entry.grid[1];
  patchCount = entry.grid[0] * stride;
  patch = entry.patch;
  isPinned = false;
  renderPanels();
  document.body.dataset.image = index;
}

function readRow(levels, values) {
  return Float32Array.from(levels.subarray(patch * patchCount, (patch + 1) * patchCount), (n) => values[n]);
}

/** The current patch's row in every panel, by the panel's id. */
function computeRows() {
  const w = Number(byId("weight").value), similarity = readRow(image.similarity, cosines);
  const panelRows = { similarity };
  for (const source of data.sources) {
    const raw = readRow(image.attention[source], attentionValues), total = raw.reduce((a, b) => a + b);
    const attention = raw.map((weight) => weight / total);
    const target = similarity.map((value) => (1 - w) * value);
    for (let key = 0; key < patchCount; key++) {
      const weight = w * attention[key], start = key * patchCount;
      if (weight) for (let j = 0; j < patchCount; j++) target[j] += weight * cosines[image.similarity[start + j]];
    }
    if (data.unitDiagonal) target[patch] = 1;
    panelRows["attention-" + source] = attention;
    panelRows["target-" + source] = target;
    panelRows["change-" + source] = target.map((value, key) => value - similarity[key]);
  }
  return panelRows;
}

function renderPanel(id, drawContent, note) {
  const context = byId(id).querySelector("canvas").getContext("2d");
  drawContent(context);
  Object.assign(context, { strokeStyle: "#00e5ff", lineWidth: 4 });
  context.strokeRect((patch % stride) * cell, Math.floor(patch / stride) * cell, cell, cell);
  byId(id).querySelector("small").textContent = note;
}

function renderPanels() {
  if (!image) return;
  byId("weight-value").value = Number(byId("weight").value).toFixed(2);
  byId("patch").value = `row ${Math.floor(patch / stride)}, column ${patch % stride}${isPinned ? " (held)" : ""}`;
  renderPanel("thumbnail", (context) => context.drawImage(image.thumbnail, 0, 0, image.width, image.height), "");
  for (const [id, values] of Object.entries(computeRows())) {
    const curve = id.startsWith("attention") ? Math.sqrt : (value) => value;
    // The self-similarity is an outlier, so the second largest value sets the scale.
    const sorted = values.toSorted(), low = sorted[0], high = sorted[patchCount - 2];
    const scale = 255 / (curve(high) - curve(low) + 1e-12);
    renderPanel(id, (context) => values.forEach((value, key) => {
      const level = Math.min(255, Math.floor((curve(value) - curve(low)) * scale));
      context.fillStyle = `rgb(${data.colours.slice(3 * level, 3 * level + 3)})`;
      context.fillRect((key % stride) * cell, Math.floor(key / stride) * cell, cell, cell);
    }), `${+low.toFixed(3)} to ${+high.toFixed(3)}`);
  }
}

function selectPatch(column, row) {
  const clampIndex = (value, count) => Math.max(0, Math.min(count - 1, Math.floor(value)));
  const next = clampIndex(row, image.rows) * stride + clampIndex(column, image.columns);
  const moved = next !== patch;
  patch = next;
  return moved;
}

for (const canvas of document.querySelectorAll("canvas")) {
  const trackPointer = (event) => {
    const cells = canvas.width / canvas.clientWidth / cell;
    return selectPatch(event.offsetX * cells, event.offsetY * cells);
  };
  canvas.onpointermove = (event) => image && !isPinned && trackPointer(event) && renderPanels();
  canvas.onclick = (event) => {
    if (!image) return;
    trackPointer(event);
    isPinned = !isPinned;
    renderPanels();
  };
}
document.querySelector("main").onkeydown = (event) => {
  const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (!step || !image) return;
  event.preventDefault();
  selectPatch((patch % stride) + step[0], Math.floor(patch / stride) + step[1]);
  renderPanels();
};
byId("weight").oninput = renderPanels;
byId("image").onchange = loadImage;
loadImage();
