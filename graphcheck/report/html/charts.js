// The plot of error along the depth, and the chosen layer's histograms and map.
const plot = { left: 44, top: 14, bottom: 30 };

function drawPlot() {
  const svg = $("plot");
  svg.replaceChildren();
  const right = svg.clientWidth - 4;
  const floor = svg.clientHeight - plot.bottom;
  plot.step = (right - plot.left) / layers.length;
  plot.x = (index) => plot.left + (index + 0.5) * plot.step;
  plot.floor = floor;
  const y = drawAxes(svg, right, floor);
  const at = (layer, key) => `${plot.x(layer.index).toFixed(1)} ${y(layer[key]).toFixed(1)}`;
  const dots = (some) => some.map((layer) => `M${at(layer, "error")}h0`).join("");

  const edge = (layer) => (plot.x(layer.index) + plot.step / 2).toFixed(1);
  const stairs = layers.map((layer) => `V${y(layer.limit).toFixed(1)}H${edge(layer)}`).join("");
  add(svg, "path", { class: "allowed", d: `M${plot.left} ${floor}${stairs}V${floor}Z` });
  add(svg, "path", { class: "limit", d: `M${plot.left} ${y(layers[0].limit)}${stairs}` });
  const known = layers.filter((layer) => layer.inherited !== null);
  if (known.length) add(svg, "path", { class: "inherited", d: `M${known.map((layer) => at(layer, "inherited")).join("L")}` });
  plot.cursor = add(svg, "path", { class: "cursor" });
  add(svg, "path", { class: "own", "stroke-width": Math.max(2, Math.min(6, plot.step)), d: dots(layers) });
  add(svg, "path", { class: "over", d: dots(layers.filter((layer) => layer.over)) });
  drawFlags(svg, y);
}

// Draws a logarithmic axis, with a row of its own for zero and for non-finite errors, and returns its scale.
function drawAxes(svg, right, floor) {
  const numbers = layers.flatMap((layer) => [layer.error, layer.limit, layer.inherited ?? 0]);
  const powers = numbers.filter((number) => number > 0 && number < Infinity).map(Math.log10);
  const low = Math.max(-18, Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? -7)));
  const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b), low)));
  const endless = numbers.some((number) => !Number.isFinite(number));
  const [first, last] = [floor - 16, plot.top + (endless ? 18 : 0)];
  const y = (number) => {
    if (!Number.isFinite(number)) return plot.top;
    return number ? first + ((last - first) * Math.max(0, Math.log10(number) - low)) / (high - low) : floor;
  };
  const rule = (height, label) => {
    add(svg, "path", { class: "grid", d: `M${plot.left} ${height}H${right}` });
    add(svg, "text", { x: plot.left - 6, y: height + 4, "text-anchor": "end" }, label);
  };
  rule(floor, "0");
  if (endless) rule(plot.top, "inf");
  for (let power = low; power <= high; power += Math.ceil((high - low) / 8)) rule(y(10 ** power), power ? `1e${power}` : "1");

  const least = Math.max(1, 70 / plot.step);
  const stride = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
  for (let index = 0; index < layers.length; index += stride) {
    add(svg, "text", { x: plot.x(index), y: floor + 15, "text-anchor": "middle" }, index);
  }
  add(svg, "text", { x: (plot.left + right) / 2, y: floor + 30, "text-anchor": "middle" }, "layers in execution order");
  return y;
}

function drawFlags(svg, y) {
  let taken = 0;
  data.findings.forEach((index, number) => {
    if (index === null || plot.x(index) < taken) return;
    const layer = layers[index];
    const label = `${number + 1}. ${layer.name.length > 36 ? `…${layer.name.slice(-35)}` : layer.name}`;
    const text = add(svg, "text", { class: "flag", y: y(layer.error) - 9 }, label);
    const width = text.getComputedTextLength();
    const x = Math.max(taken, plot.left, Math.min(plot.x(index) - width / 2, svg.clientWidth - width));
    text.setAttribute("x", x);
    taken = x + width + 8;
  });
}

// The layer under the pointer. Where many share a few pixels, the one that is worst for its limit.
function layerAt(event) {
  const position = (event.clientX - $("plot").getBoundingClientRect().left - plot.left) / plot.step;
  const centre = Math.max(0, Math.min(layers.length - 1, Math.floor(position)));
  const reach = Math.floor(4 / plot.step);
  const near = layers.slice(Math.max(0, centre - reach), centre + reach + 1);
  return near.reduce((best, layer) => (rank(layer.ratio) > rank(best.ratio) ? layer : best), layers[centre]);
}

function showTip(event) {
  const [layer, tip] = [layerAt(event), $("tip")];
  tip.textContent = `${layer.name}\n${layer.op}\nown ${scientific(layer.error)}, limit ${scientific(layer.limit)}`;
  const [x, width] = [plot.x(layer.index), $("plot").clientWidth];
  tip.style.left = x < width / 2 ? `${x + 12}px` : "";
  tip.style.right = x < width / 2 ? "" : `${width - x + 12}px`;
  tip.hidden = false;
}

function drawDetail(layer) {
  plot.cursor.setAttribute("d", `M${plot.x(layer.index)} ${plot.top}V${plot.floor}`);
  $("detail").classList.toggle("over", layer.over);
  $("detail-name").textContent = layer.name;
  $("detail-facts").replaceChildren();
  const facts = {
    "Own error": `${scientific(layer.error)}, ${layer.over ? "over" : "within"} its limit of ${scientific(layer.limit)}`,
    "With inherited": scientific(layer.inherited),
    Op: layer.op, Source: layer.source, Value: layer.value,
    Tensor: `${layer.dtype} [${layer.shape.join(", ")}]`, "Ran on": layer.provider,
  };
  for (const [label, text] of Object.entries(facts).filter(([, text]) => text)) {
    add($("detail-facts"), "dt", {}, label);
    add($("detail-facts"), "dd", { title: text }, text);
  }
  for (const figure of document.querySelectorAll("#detail figure")) figure.hidden = !layer.picture;
  $("no-picture").hidden = Boolean(layer.picture);
  if (!layer.picture) return;
  const [low, high, peak, rows] = layer.picture.slice(0, 4).map(Number);
  const [bars, shades] = layer.picture.slice(4).map((text) => Array.from(atob(text), (c) => c.charCodeAt(0)));
  drawHistograms(low, high, bars.slice(0, bars.length / 2), bars.slice(bars.length / 2));
  drawMap(layer.shape, peak, rows, shades);
}

function drawHistograms(low, high, expected, actual) {
  const svg = $("histogram");
  svg.replaceChildren();
  const [width, floor] = [svg.clientWidth, svg.clientHeight - 18];
  const step = width / expected.length;
  const top = (bar) => floor - (bar ? Math.max(2, (bar / 255) * (floor - 2)) : 0);
  expected.forEach((bar, bin) => {
    add(svg, "rect", { class: "expected", x: bin * step, y: top(bar), width: step - 1, height: floor - top(bar) });
  });
  add(svg, "path", { class: "grid", d: `M0 ${floor}H${width}` });
  add(svg, "path", { class: "actual", d: `M0 ${floor}${actual.map((bar) => `V${top(bar)}h${step}`).join("")}V${floor}` });
  ["start", "middle", "end"].forEach((anchor, half) => {
    add(svg, "text", { x: (width * half) / 2, y: floor + 15, "text-anchor": anchor }, plain(low + ((high - low) * half) / 2));
  });
}

function drawMap(shape, peak, rows, shades) {
  const svg = $("map");
  svg.replaceChildren();
  const [left, floor, columns] = [34, svg.clientHeight - 18, shades.length / rows];
  const [width, height] = [(svg.clientWidth - left) / columns, floor / rows];
  // As in tensors/picture.py: images keep channels on axis 1, sequences and matrices last.
  const channels = shape.at(shape.length > 3 ? 1 : -1) ?? 1;
  const positions = shape.reduce((a, b) => a * b, 1) / channels;
  const span = (part, parts, total) => {
    const [first, last] = [Math.floor((part * total) / parts), Math.floor(((part + 1) * total) / parts) - 1];
    return last > first ? `${first} to ${last}` : first;
  };
  add(svg, "rect", { class: "ground", x: left, width: width * columns, height: floor });
  shades.forEach((shade, cell) => {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    const box = { x: left + column * width, y: row * height, width, height };
    const place = `channel ${span(row, rows, channels)}, position ${span(column, columns, positions)}`;
    const size = shade === 255 && !peak ? "not finite" : scientific((shade / 255) * peak);
    add(add(svg, "rect", { class: "cell", "fill-opacity": shade / 255, ...box }), "title", {}, `${place}: ${size}`);
  });
  add(svg, "text", { x: left - 5, y: 9, "text-anchor": "end" }, 0);
  add(svg, "text", { x: left - 5, y: floor, "text-anchor": "end" }, channels - 1);
  add(svg, "text", { transform: `translate(${left - 8} ${floor / 2}) rotate(-90)`, "text-anchor": "middle" }, "channel");
  (positions > 1 ? [0, "position", positions - 1] : []).forEach((label, half) => {
    const x = left + (width * columns * half) / 2;
    add(svg, "text", { x, y: floor + 15, "text-anchor": ["start", "middle", "end"][half] }, label);
  });
  $("peak").textContent = scientific(peak);
}
