// The data that layers.py packed, the page's one state, and helpers. Names reach the page only as text.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const textOf = (number) => data.texts[number];

const NOT_COMPARABLE = "not comparable";

const layers = data.layers.map(([lists, names, sizes, spelt, shape, over, picture], index) => {
  const [modules, ops, sources] = lists.map((numbers) => numbers.map(textOf));
  const [value, dtype, provider, input, excuse, incomparable] = names.map(textOf);
  const [error, limit, inherited] = sizes.map((size) => (size === null ? null : Number(size)));
  const layer = {
    index, modules, ops, sources, value, dtype, input, excuse, incomparable, error, limit, inherited, shape, over, picture,
    name: modules.map((module) => module || data.words.model).join(", ") || value,
    op: ops[0] ?? "",
    provider: provider.replace(/ExecutionProvider$/, ""),
    text: { error: textOf(spelt[0]), limit: textOf(spelt[1]), inherited: textOf(spelt[2]) },
    ratio: error === 0 ? 0 : error / limit,
    findings: [],
  };
  if (!incomparable) return layer;
  return { ...layer, error: null, ratio: null, inherited: null, text: { ...layer.text, error: NOT_COMPARABLE, inherited: "" } };
});

data.findings.forEach((finding, index) => {
  for (const [row, name] of finding.marks) {
    // The worst element, the hint and the nodes are those of the finding's own row.
    const { warning, size } = finding;
    layers[row].findings.push({ ...(row === finding.layer ? finding : { warning, size, nodes: [] }), name, number: index + 1 });
  }
});

// How a layer stands, the mildest first. Only a finding is red, so that it stands out from what it spoils.
const TONES = ["blank", "sound", "over", "warned", "blamed"];

function toneOf(layer) {
  if (layer.findings.length) return layer.findings.every((finding) => finding.warning) ? "warned" : "blamed";
  if (layer.incomparable) return "blank";
  return layer.over ? "over" : "sound";
}
for (const layer of layers) layer.tone = toneOf(layer);

// For ordering: an absent number is the least, and NaN the worst.
const rank = (number) => (number === null ? -1 : Number.isNaN(number) ? Infinity : number);
const isWorse = (a, b) => (TONES.indexOf(a.tone) - TONES.indexOf(b.tone) || rank(a.error) - rank(b.error)) > 0;
const worstOf = (some) => some.reduce((worst, layer) => (isWorse(layer, worst) ? layer : worst));

// Every part of the page shows this one layer: each adds a function to `views`, and changes it through `choose`.
let chosen = layers[data.findings.find((finding) => !finding.warning)?.layer] ?? worstOf(layers);
const views = [];

function choose(layer = chosen) {
  chosen = layer;
  for (const view of views) view();
}

// Returns the item that a key leads to from `current`, if it is one of those that move through a list.
function moved(event, items, current, [back, forth]) {
  const at = items.indexOf(current);
  const moves = { [back]: at - 1, [forth]: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: Infinity };
  if (!(event.key in moves) || event.altKey) return undefined;
  event.preventDefault();
  return items[Math.max(0, Math.min(items.length - 1, moves[event.key]))];
}

// Scrolls a box to one of its rows. Unlike `scrollIntoView`, it leaves the page, and a notebook round it, alone.
function keepInView(box, row, covered = 0) {
  const [outer, inner] = [box.getBoundingClientRect(), row.getBoundingClientRect()];
  if (inner.top < outer.top + covered || inner.bottom > outer.bottom) {
    box.scrollTop += inner.top - outer.top - (outer.height + covered - inner.height) / 2;
  }
}

function scientific(number) {
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "nan" : "inf";
  return number ? number.toExponential(1).replace(/e([+-])(\d)$/, "e$10$2") : "0";
}

function plain(number) {
  const size = Math.abs(number);
  return size >= 0.01 && size < 1e5 ? String(Number(number.toPrecision(3))) : scientific(number);
}

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// A long name wraps after its dots and slashes, and is never cut.
function addName(parent, name) {
  for (const part of name.split(/(?<=[^ ][./])/)) parent.append(part, document.createElement("wbr"));
}

// Adds a text whose numbers stay on one line, as numbers.py has them in the rest of the page.
function addText(parent, text) {
  text.split(new RegExp(`(${data.numberPattern})`)).forEach((part, at) => {
    if (at % 2) add(parent, "span", { class: "whole" }, part);
    else parent.append(part);
  });
}
