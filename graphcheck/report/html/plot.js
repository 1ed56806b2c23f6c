// The plot of error along the depth.
const SPREAD = 12; // pixels for each layer, at which a pointer or a finger can pick any of them
const REACH = 8; // a pointer this near to a dot means that dot
const FINDING_RADIUS = 5;
const plot = { top: 24, bottom: 18, margin: 6 };

function drawPlot() {
  const svg = $("plot");
  const fitted = ($("plot-box").clientWidth - 2 * plot.margin) / layers.length;
  if (fitted <= 0) return; // in a frame that is not shown yet
  $("spread").parentElement.hidden = fitted >= SPREAD;
  plot.step = $("spread").checked ? Math.max(fitted, SPREAD) : fitted;
  plot.width = plot.step * layers.length + 2 * plot.margin;
  plot.floor = svg.clientHeight - plot.bottom;
  plot.x = (layer) => plot.margin + (layer.index + 0.5) * plot.step;
  svg.replaceChildren();
  svg.style.width = `${Math.floor(plot.width)}px`;
  const y = (plot.y = drawAxes(svg));
  const at = (layer, key) => `${plot.x(layer).toFixed(1)} ${y(layer[key]).toFixed(1)}`;

  const stairs = layers.map((layer) => `V${y(layer.limit).toFixed(1)}H${(plot.x(layer) + plot.step / 2).toFixed(1)}`).join("");
  add(svg, "path", { class: "allowed", d: `M${plot.margin} ${plot.floor}${stairs}V${plot.floor}Z` });
  add(svg, "path", { class: "limit", d: `M${plot.margin} ${y(layers[0].limit)}${stairs}` });
  const known = layers.filter((layer) => layer.inherited !== null);
  if (known.length) add(svg, "path", { class: "inherited", d: `M${known.map((layer) => at(layer, "inherited")).join("L")}` });
  plot.cursor = add(svg, "path", { class: "cursor" });
  for (const tone of TONES) {
    const some = layers.filter((layer) => layer.tone === tone);
    $(`key-${tone}`).hidden = !some.length;
    if (!some.length) continue;
    const width = some[0].findings.length ? 2 * FINDING_RADIUS : Math.max(2.5, Math.min(6, plot.step));
    add(svg, "path", { class: `dots ${tone}`, "stroke-width": width, d: some.map((layer) => `M${at(layer, "error")}h0`).join("") });
  }
  $("key-inherited").hidden = !known.length;
  plot.ring = add(svg, "circle", { class: "ring", r: REACH });
  drawFlags(svg);
  markPlot();
}

// Draws a logarithmic axis, with a row of its own for zero and for errors that are no number, and returns its scale.
function drawAxes(svg) {
  const numbers = layers.flatMap((layer) => [layer.error, layer.limit, layer.inherited ?? 0]);
  const powers = numbers.filter((number) => number > 0 && number < Infinity).map(Math.log10);
  const low = Math.max(-18, Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? -7)));
  const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b), low)));
  const endless = numbers.some((number) => !Number.isFinite(number));
  const [first, last] = [plot.floor - 16, plot.top + (endless ? 18 : 0)];
  const y = (number) => {
    if (!Number.isFinite(number)) return plot.top;
    return number ? first + ((last - first) * Math.max(0, Math.log10(number) - low)) / (high - low) : plot.floor;
  };
  $("scale").replaceChildren();
  const rule = (number) => {
    add(svg, "path", { class: "grid", d: `M0 ${y(number)}H${plot.width}` });
    add($("scale"), "text", { x: "90%", y: y(number) + 4, "text-anchor": "end" }, scientific(number).replace(".0", ""));
  };
  rule(0);
  if (endless) rule(Infinity);
  for (let power = low; power <= high; power += Math.ceil((high - low) / 8)) rule(10 ** power);

  const least = Math.max(1, 60 / plot.step);
  const stride = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
  for (let index = 0; index < layers.length; index += stride) {
    add(svg, "text", { x: plot.x(layers[index]), y: plot.floor + 15, "text-anchor": "middle" }, index);
  }
  return y;
}

function drawFlags(svg) {
  let taken = 0;
  for (const layer of layers.filter((each) => each.findings.length)) {
    if (plot.x(layer) < taken) continue;
    const { number, name } = layer.findings[0];
    const label = `${number}. ${name.length > 36 ? `…${name.slice(-35)}` : name}`;
    const text = add(svg, "text", { class: `flag ${layer.tone}`, y: plot.y(layer.error) - 12 }, label);
    const width = text.getComputedTextLength();
    const x = Math.max(taken, Math.min(plot.x(layer) - width / 2, plot.width - width));
    text.setAttribute("x", x);
    taken = x + width + 8;
  }
}

function markPlot() {
  if (!plot.cursor) return;
  const [x, box] = [plot.x(chosen), $("plot-box")];
  plot.cursor.setAttribute("d", `M${x} ${plot.top}V${plot.floor}`);
  plot.ring.setAttribute("cx", x);
  plot.ring.setAttribute("cy", plot.y(chosen.error));
  box.ariaValueNow = chosen.index;
  box.ariaValueText = chosen.name;
  if (x < box.scrollLeft || x > box.scrollLeft + box.clientWidth) box.scrollLeft = x - box.clientWidth / 2;
}

// The layer that the pointer means: a finding's dot that it is on, the nearest dot, or else the one in its column.
function layerAt(event) {
  const frame = $("plot").getBoundingClientRect();
  const [x, y] = [event.clientX - frame.left, event.clientY - frame.top];
  const distance = (layer) => Math.hypot(plot.x(layer) - x, plot.y(layer.error) - y);
  const near = layers.filter((layer) => distance(layer) <= REACH).sort((a, b) => distance(a) - distance(b));
  const column = Math.max(0, Math.min(layers.length - 1, Math.floor((x - plot.margin) / plot.step)));
  return near.find((layer) => layer.findings.length && distance(layer) <= FINDING_RADIUS) ?? near[0] ?? layers[column];
}

function showTip(event) {
  const [layer, tip, box] = [layerAt(event), $("tip"), $("plot-box")];
  const size = layer.incomparable ? errorInWords(layer) : `error ${layer.text.error}, limit ${layer.text.limit}`;
  tip.replaceChildren();
  addText(tip, `${layer.index}. ${layer.name}\n${layer.op}\n${size}`);
  const x = plot.x(layer) - box.scrollLeft;
  tip.style.left = x < box.clientWidth / 2 ? `${box.offsetLeft + x + 12}px` : "";
  tip.style.right = x < box.clientWidth / 2 ? "" : `${box.clientWidth - x + 12}px`;
  tip.hidden = event.pointerType === "touch";
}

function startPlot() {
  $("plot").onpointermove = showTip;
  $("plot").onpointerleave = () => ($("tip").hidden = true);
  $("plot").onclick = (event) => choose(layerAt(event));
  $("plot-box").onkeydown = (event) => {
    const layer = moved(event, layers, chosen, ["ArrowLeft", "ArrowRight"]);
    if (layer) choose(layer);
  };
  $("spread").oninput = drawPlot;
  views.push(markPlot);
}
