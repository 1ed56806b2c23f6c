// The chosen layer: its facts, the histograms of both sides, and the map of their difference.
const AXIS_ROOM = 18;

function drawDetail() {
  $("detail").className = `card ${chosen.tone}`;
  $("detail-name").replaceChildren();
  addName($("detail-name"), chosen.name);
  $("detail-place").textContent = `layer ${chosen.index}`;
  $("previous").disabled = chosen.index === 0;
  $("next").disabled = chosen.index === layers.length - 1;
  $("detail-facts").replaceChildren();
  for (const [label, text, style = ""] of factsOf(chosen).filter(([, text]) => text)) {
    add($("detail-facts"), "dt", {}, label);
    addText(add($("detail-facts"), "dd", { class: style }), text);
  }
  const drawn = Boolean(chosen.picture) && !chosen.incomparable;
  for (const figure of document.querySelectorAll("#detail figure")) figure.hidden = !drawn;
  $("no-numbers").hidden = !chosen.incomparable;
  $("no-picture").hidden = drawn || Boolean(chosen.incomparable);
  if (!drawn) return;
  const [range, packed, rows, shape, axis, worst, nonfinite, ofOperand] = chosen.picture;
  const [low, high, peak] = range.map(Number);
  const [bars, shades] = packed.map((text) => Array.from(atob(text), (c) => c.charCodeAt(0)));
  drawHistograms(low, high, bars.slice(0, bars.length / 2), bars.slice(bars.length / 2), nonfinite);
  drawMap({ peak, rows, shades, shape, axis, worst, ofOperand, nonfinite });
}

function errorInWords(layer) {
  if (layer.incomparable) return `${NOT_COMPARABLE}: ${layer.incomparable}`;
  if (!layer.over) return `${layer.text.error}, within its limit of ${layer.text.limit}`;
  const spoilt = data.cumulative && !layer.findings.length ? ", which it may inherit from the finding" : "";
  return `${layer.text.error}, over its limit of ${layer.text.limit}${spoilt}`;
}

// Where a layer passes, each element that is not finite is so on both sides, and its error leaves them out.
function unseenOf({ picture, over, incomparable, findings }) {
  if (!picture || over || incomparable || findings.length) return "";
  const [, , , shape, , , [count]] = picture;
  return count ? `${count} of ${shape.reduce((a, b) => a * b, 1)} elements, which are NaN or infinite on both sides` : "";
}

function factsOf(layer) {
  const isEndless = !layer.incomparable && !Number.isFinite(layer.error);
  // A finding's row may hold an output's error, or a weight's, which only the finding's words explain.
  const told = layer.findings.some(({ error }) => isEndless || error === layer.text.error);
  return [
    ...layer.findings.flatMap(({ number, warning, size, worst, hint, leniency }) => [
      [`${warning ? "Warning" : "Finding"} ${number}`, size, "toned"],
      ["Worst", worst],
      ["Hint", hint],
      ["Only a warning", leniency],
    ]),
    [data.words.error, told ? "" : errorInWords(layer)],
    ["Not comparable", unseenOf(layer)],
    ["With inherited", told ? "" : layer.text.inherited],
    ["Excused", layer.excuse],
    ["Input", layer.input],
    ["Op", layer.op],
    ["Source", layer.sources[0]],
    ["Fused with", [...layer.ops.slice(1), ...layer.sources.slice(1)].join(", ")],
    ["Tensor", layer.dtype && `${layer.value}: ${layer.dtype} [${layer.shape.join(", ")}]`],
    ["Ran on", layer.provider],
  ];
}

function addLabels(svg, labels, left, right, y) {
  labels.forEach((label, half) => {
    add(svg, "text", { x: left + ((right - left) * half) / 2, y, "text-anchor": ["start", "middle", "end"][half] }, label);
  });
}

function drawHistograms(low, high, expected, actual, nonfinite) {
  const svg = $("histogram");
  svg.replaceChildren();
  const [width, floor] = [svg.clientWidth, Math.max(0, svg.clientHeight - AXIS_ROOM)];
  const step = width / expected.length;
  const top = (bar) => floor - (bar ? Math.max(2, (bar / data.shades.tallest) * (floor - 2)) : 0);
  expected.forEach((bar, bin) => {
    add(svg, "rect", { class: "expected", x: bin * step, y: top(bar), width: step * 0.93, height: floor - top(bar) });
  });
  add(svg, "path", { class: "grid", d: `M0 ${floor}H${width}` });
  add(svg, "path", { class: "actual", d: `M0 ${floor}${actual.map((bar) => `V${top(bar)}h${step}`).join("")}V${floor}` });
  addLabels(svg, [low, (low + high) / 2, high].map(plain), 0, width, floor + 15);
  $("nonfinite").hidden = !nonfinite.some(Boolean);
  $("nonfinite-counts").textContent = `${nonfinite[1]} checked, ${nonfinite[0]} in the reference`;
}

function drawMap({ peak, rows, shades, shape, axis, worst, ofOperand, nonfinite }) {
  const svg = $("map");
  svg.replaceChildren();
  const [left, floor, columns] = [axis === null ? 0 : 46, Math.max(0, svg.clientHeight - AXIS_ROOM), shades.length / rows];
  const [width, height] = [Math.max(0, svg.clientWidth - left) / columns, floor / rows];
  const channels = axis === null ? 1 : shape[axis];
  const positions = shape.reduce((a, b) => a * b, 1) / channels;
  const place = (channel, position) => (axis === null ? `element ${position}` : `channel ${channel}, position ${position}`);
  // The groups are those of tensors/picture.py.
  const span = (part, parts, total) => {
    const [first, last] = [Math.floor((part * total) / parts), Math.floor(((part + 1) * total) / parts) - 1];
    return last > first ? `${first} to ${last}` : first;
  };
  const equal = nonfinite.some(Boolean) ? "equal where finite" : "equal";
  add(svg, "rect", { class: "ground", x: left, width: width * columns, height: floor });
  shades.forEach((shade, cell) => {
    const [row, column, broken] = [Math.floor(cell / columns), cell % columns, shade === data.shades.notFinite];
    const share = broken ? 1 : shade / data.shades.peak;
    const box = { x: left + column * width, y: row * height, width, height, "fill-opacity": share };
    const size = broken ? "not finite" : shade ? `up to ${scientific(share * peak)}` : equal;
    const rect = add(svg, "rect", { class: broken ? "cell broken" : "cell", ...box });
    add(rect, "title", {}, `${place(span(row, rows, channels), span(column, columns, positions))}: ${size}`);
  });
  addLabels(svg, positions > 1 ? [0, axis === null ? "element" : "position", positions - 1] : [], left, left + width * columns, floor + 15);
  if (axis !== null) drawChannels(svg, left, floor, channels, worst?.[0]);

  $("map-note").textContent = [
    `${ofOperand ? "Both pictures are of the operand that this layer read, of shape" : "Shape"} [${shape.join(", ")}].`,
    axis === null ? "" : `Axis ${axis} holds ${channels === 1 ? "one channel" : `the ${channels} channels`}.`,
    worst ? `Worst at ${place(...worst)}.` : nonfinite.some(Boolean) ? "The finite elements are equal." : "All elements are equal.",
  ].join(" ");
  $("map-cell").textContent = "Point at a cell for its size.";
  $("peak").textContent = scientific(peak);
  $("ramp").hidden = !peak;
  $("key-broken").hidden = !shades.includes(data.shades.notFinite);
}

// Labels the first, the last and the worst channel; the worst one wins where they would collide.
function drawChannels(svg, left, floor, channels, worst) {
  const y = (channel) => Math.max(9, Math.min(floor, ((channel + 0.5) * floor) / channels + 4));
  const ends = [...new Set([0, channels - 1])].filter((end) => worst === undefined || Math.abs(y(end) - y(worst)) > 11);
  for (const end of ends) add(svg, "text", { x: left - 5, y: y(end), "text-anchor": "end" }, end);
  if (worst !== undefined) add(svg, "text", { class: "worst", x: left - 5, y: y(worst), "text-anchor": "end" }, worst);
  add(svg, "text", { transform: `translate(9 ${floor / 2}) rotate(-90)`, "text-anchor": "middle" }, "channel");
}

function startDetail() {
  $("previous").onclick = () => choose(layers[chosen.index - 1]);
  $("next").onclick = () => choose(layers[chosen.index + 1]);
  $("to-table").onclick = () => $("scroller").scrollIntoView({ block: "center" });
  $("map").onpointerover = ({ target }) => {
    if (!target.matches(".cell")) return;
    $("map-cell").replaceChildren();
    addText($("map-cell"), target.textContent);
  };
  views.push(drawDetail);
}

// Chooses a layer from a place on the page where its detail may be out of sight.
function reveal(layer) {
  choose(layer);
  $("detail").scrollIntoView({ block: $("detail").offsetHeight < innerHeight ? "nearest" : "start" });
}
