// Which layers a filter's text finds, and which of them it most likely means.
const lowered = (names) => names.map((name) => name.toLowerCase());

for (const layer of layers) {
  const nodes = layer.findings.flatMap((finding) => finding.nodes);
  const shortOps = layer.ops.map((op) => op.replace(/^aten\./, ""));
  const remarks = [layer.excuse && `excused ${layer.excuse}`, layer.incomparable && NOT_COMPARABLE];
  const numbered = layer.modules.filter((module) => /^\d/.test(module)).map((module) => `module ${module}`); // as findings say it
  layer.moduleNames = lowered([layer.name, ...layer.modules, ...numbered, ...layer.findings.map((finding) => finding.name)]);
  layer.otherNames = lowered([layer.value, layer.provider, ...layer.ops, ...shortOps, ...layer.sources, ...nodes]);
  layer.words = [...layer.moduleNames, ...layer.otherNames, ...lowered(remarks)].join("\n");
}

// The ways in which a layer can answer to a text, the closest first. The examples are for "fc".
const CLOSENESS = [
  (layer, text) => layer.moduleNames.includes(text), // fc
  (layer, text) => layer.moduleNames.some((name) => name.startsWith(`${text}.`)), // fc.0
  (layer, text) => layer.moduleNames.some((name) => `.${name}.`.includes(`.${text}.`)), // blocks.0.fc
  (layer, text) => layer.otherNames.includes(text), // a whole op, tensor, node or line
  () => true, // blocks.0.fc1
];

const tidied = (typed) => typed.trim().toLowerCase();

function matching(typed) {
  const words = tidied(typed).split(/\s+/);
  return layers.filter((layer) => words.every((word) => layer.words.includes(word)));
}

// Among equally close layers, the findings that blame that very name come first, then any other, errors before warnings.
function closestFirst(some, typed) {
  const text = tidied(typed);
  const keysOf = (layer) => [
    CLOSENESS.findIndex((answers) => answers(layer, text)),
    !layer.findings.some((finding) => finding.name.toLowerCase() === text),
    layer.tone !== "blamed",
    layer.findings[0]?.number ?? data.findings.length + 1,
  ];
  const keys = new Map(some.map((layer) => [layer, keysOf(layer)]));
  const order = (a, b) => keys.get(a).map((key, at) => key - keys.get(b)[at]).find(Boolean) ?? 0;
  return [...some].sort(order);
}
