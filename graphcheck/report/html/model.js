// The data that layers.py packed, and helpers. Names reach the page only as text, never as markup.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const layers = data.layers.map((row, index) => {
  const modules = row[0].map((number) => data.texts[number]);
  const [value, op, source, dtype, provider] = row.slice(1, 6).map((number) => data.texts[number]);
  const [error, limit, inherited] = row.slice(7, 10).map((number) => (number === null ? null : Number(number)));
  const name = modules.map((module) => module || "(model)").join(", ") || value;
  return {
    index, modules, name, value, op, source, dtype, error, limit, inherited,
    provider: provider.replace(/ExecutionProvider$/, ""),
    shape: row[6], over: row[10], picture: row[11],
    ratio: error === 0 ? 0 : error / limit,
    words: [name, value, op, source, provider].join("\n").toLowerCase(),
  };
});

function scientific(number) {
  if (number === null) return "";
  if (number === 0 || Number.isNaN(number)) return String(number);
  return Number.isFinite(number) ? number.toExponential(1).replace("+", "") : "inf";
}

function plain(number) {
  const size = Math.abs(number);
  return size >= 0.01 && size < 1e5 ? String(Number(number.toPrecision(3))) : scientific(number);
}

// For ordering: an absent number is the least, and NaN the worst.
const rank = (number) => (number === null ? -1 : Number.isNaN(number) ? Infinity : number);

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}
