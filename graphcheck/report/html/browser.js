// The module tree and the layer table. Only what is in view is built, so thousands of layers stay quick.
const ROW_HEIGHT = 28;
const ROWS_BUILT = 40;
const COLUMNS = [
  { key: "index", label: "#", width: "56px", text: String },
  { key: "name", label: "Modules", width: "auto" },
  { key: "op", label: "Op", width: "16%" },
  { key: "value", label: "Value", width: "12%" },
  { key: "provider", label: "Ran on", width: "78px" },
  { key: "error", label: "Own error", width: "86px", text: scientific },
  { key: "limit", label: "Limit", width: "62px", text: scientific },
  { key: "ratio", label: "× limit", width: "68px", text: (ratio) => (ratio < 10 ? ratio.toFixed(2) : plain(ratio)) },
  { key: "inherited", label: "Inherited", width: "82px", text: scientific },
].filter(({ key }) => layers.some((layer) => layer[key] !== "" && layer[key] !== null));
const view = { rows: layers, chosen: layers[0], column: COLUMNS[0], descending: false, scope: null };

function refreshTable() {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  const { key, text: numeric } = view.column;
  const collator = new Intl.Collator("en", { numeric: true });
  const order = numeric ? (a, b) => rank(a[key]) - rank(b[key]) || 0 : (a, b) => collator.compare(a[key], b[key]);
  view.rows = [...(view.scope ? view.scope.layers : layers)]
    .filter((layer) => (layer.over || !$("only-over").checked) && words.every((word) => layer.words.includes(word)))
    .sort((a, b) => (view.descending ? order(b, a) : order(a, b)));
  for (const column of COLUMNS) {
    column.header.ariaSort = column !== view.column ? null : view.descending ? "descending" : "ascending";
  }
  $("count").textContent = `${view.rows.length} of ${layers.length}`;
  $("scroller").scrollTop = 0;
  drawRows();
}

function drawRows() {
  const body = $("layers").tBodies[0];
  const first = Math.max(0, Math.floor($("scroller").scrollTop / ROW_HEIGHT) - 10);
  const shown = view.rows.slice(first, first + ROWS_BUILT);
  body.replaceChildren();
  add(body, "tr").style.height = `${first * ROW_HEIGHT}px`;
  for (const layer of shown) {
    const row = add(body, "tr", { class: `layer${layer.over ? " over" : ""}${layer === view.chosen ? " chosen" : ""}` });
    row.onclick = () => choose(layer);
    for (const { key, text } of COLUMNS) {
      if (text) add(row, "td", { class: "number" }, text(layer[key]));
      else add(row, "td", { title: layer[key] }, key === "op" ? layer.op.replace(/^aten\./, "") : layer[key]);
    }
  }
  add(body, "tr").style.height = `${(view.rows.length - first - shown.length) * ROW_HEIGHT}px`;
}

function choose(layer) {
  view.chosen = layer;
  drawDetail(layer);
  const [scroller, position] = [$("scroller"), view.rows.indexOf(layer)];
  const offset = position * ROW_HEIGHT - scroller.scrollTop;
  if (position >= 0 && (offset < 0 || offset > scroller.clientHeight - 2 * ROW_HEIGHT)) {
    scroller.scrollTop += offset - scroller.clientHeight / 2;
  }
  drawRows();
}

function buildHeader() {
  for (const column of COLUMNS) {
    column.header = add($("layers").tHead.rows[0], "th", { class: column.text ? "number" : "" });
    column.header.style.width = column.width;
    add(column.header, "button", {}, column.label).onclick = () => {
      const worstFirst = Boolean(column.text) && column.key !== "index";
      view.descending = view.column === column ? !view.descending : worstFirst;
      view.column = column;
      refreshTable();
    };
  }
}

function buildTree() {
  const make = (name, path) => ({ name, path, children: new Map(), layers: new Set(), worst: 0, over: false });
  const root = make("(model)", "");
  for (const layer of layers) {
    const touch = (node) => {
      node.layers.add(layer);
      node.over ||= layer.over;
      if (rank(layer.error) > rank(node.worst)) node.worst = layer.error;
      return node;
    };
    touch(root);
    for (const module of layer.modules.filter(Boolean)) {
      let node = root;
      for (const part of module.split(".")) {
        if (!node.children.has(part)) node.children.set(part, make(part, node === root ? part : `${node.path}.${part}`));
        node = touch(node.children.get(part));
      }
    }
  }
  return root;
}

// A branch starts open if it leads to the chosen layer, or is the only way on.
function drawModule(parent, node, only) {
  const row = add(parent, "div", { class: `module${node.over ? " over" : ""}` });
  const toggle = add(row, node.children.size ? "button" : "span", { class: "toggle" });
  add(row, "button", { class: "name", title: node.path }, node.name).onclick = () => setScope(node, row);
  add(row, "span", { class: "number" }, scientific(node.worst));
  if (!node.children.size) return;
  const branch = add(parent, "div", { class: "children" });
  const setOpen = (open) => {
    if (open && !branch.firstChild) for (const child of node.children.values()) drawModule(branch, child, node.children.size === 1);
    branch.hidden = !open;
    toggle.textContent = open ? "▾" : "▸";
    toggle.ariaExpanded = open;
  };
  toggle.ariaLabel = `Modules in ${node.name}`;
  toggle.onclick = () => setOpen(branch.hidden);
  setOpen(only || (node.over && node.layers.has(view.chosen)));
}

function setScope(node, row) {
  $("tree").querySelector(".chosen")?.classList.remove("chosen");
  view.scope = node?.path && node !== view.scope ? node : null;
  if (view.scope) row.classList.add("chosen");
  $("scope").hidden = !view.scope;
  $("scope").textContent = view.scope ? `× ${node.path}` : "";
  refreshTable();
  if (view.scope && view.rows.length) choose(worstOf(view.rows));
}

const worstOf = (some) => some.reduce((best, layer) => (rank(layer.ratio) > rank(best.ratio) ? layer : best));

function listen() {
  $("filter").oninput = $("only-over").onchange = refreshTable;
  $("scope").onclick = () => setScope(null);
  $("scroller").onscroll = drawRows;
  $("scroller").onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!move) return;
    event.preventDefault();
    choose(view.rows[view.rows.indexOf(view.chosen) + move] ?? view.chosen);
  };
  $("plot").onpointermove = showTip;
  $("plot").onpointerleave = () => ($("tip").hidden = true);
  $("plot").onclick = (event) => choose(layerAt(event));
  for (const button of document.querySelectorAll("[data-layer]")) {
    button.onclick = () => {
      choose(layers[button.dataset.layer]);
      $("detail").scrollIntoView({ block: "center" });
    };
  }
  window.onresize = () => {
    drawPlot();
    drawDetail(view.chosen);
  };
}

$("explorer").hidden = false;
view.chosen = layers[data.findings.find((index) => index !== null)] ?? worstOf(layers);
buildHeader();
drawModule($("tree"), buildTree(), true);
const deepest = [...$("tree").querySelectorAll(".over")].findLast((row) => view.chosen.modules.includes(row.children[1].title));
if (deepest) $("tree").scrollTop = deepest.offsetTop - $("tree").offsetTop - $("tree").clientHeight / 2;
drawPlot();
refreshTable();
choose(view.chosen);
listen();
