// The layer table. It is built a page at a time, so thousands of layers stay quick.
const PAGE_ROWS = 400;
const NAMES_LISTED = 4;
const SHORT_PARENT = 10; // letters; such a parent reads better written out
const varies = (key) => layers.some((layer) => layer[key] !== layers[0][key]);
const COLUMNS = [
  { key: "index", label: "#", number: true, text: (layer) => layer.index },
  { key: "name", label: "Modules" },
  { key: "op", label: "Op", wide: true, text: (layer) => layer.op.replace(/^aten\./, ""), absent: !layers.some((layer) => layer.op) },
  { key: "provider", label: "Ran on", wide: true, text: (layer) => layer.provider, absent: !varies("provider") },
  { key: "error", label: data.words.error, number: true, text: (layer) => layer.text.error },
  { key: "limit", label: "Limit", number: true, text: (layer) => layer.text.limit },
  { key: "ratio", label: "× limit", number: true, wide: true, text: ratioText },
  {
    key: "inherited", label: "With inherited", number: true, wide: true, text: (layer) => layer.text.inherited,
    absent: layers.every((layer) => layer.inherited === null),
  },
].filter((column) => !column.absent);
// While `byCloseness`, the filter's text orders the rows before the column does. `entered` is the row that Enter last chose.
const table = { rows: [], first: 0, column: COLUMNS[0], descending: false, byCloseness: false, entered: null };
const styleOf = ({ key, number, wide }) => `${key}${number ? " number" : ""}${wide ? " wide" : ""}`;

function ratioText({ ratio }) {
  if (ratio === null) return "";
  return ratio < 10 ? ratio.toFixed(2) : plain(ratio);
}

// The modules of one span mostly share a parent, which is then written once: "features.block1.conv, .norm".
function shortName({ modules, name }) {
  const parentOf = (module = "") => module.slice(0, Math.max(0, module.lastIndexOf(".")));
  const names = modules.slice(0, NAMES_LISTED).map((module, at) => {
    const parent = parentOf(module);
    return parent.length > SHORT_PARENT && parent === parentOf(modules[at - 1]) ? module.slice(parent.length) : module || data.words.model;
  });
  return names.join(", ") + (modules.length > NAMES_LISTED ? ` and ${modules.length - NAMES_LISTED} more` : "") || name;
}

function listRows() {
  const typed = $("filter").value;
  const { key, number } = table.column;
  const collator = new Intl.Collator("en", { numeric: true });
  const order = number ? (a, b) => rank(a[key]) - rank(b[key]) || 0 : (a, b) => collator.compare(a[key], b[key]);
  table.rows = matching(typed)
    .filter((layer) => !$("only-over").checked || layer.over || layer.findings.length)
    .sort((a, b) => (table.descending ? order(b, a) : order(a, b)));
  table.byCloseness &&= Boolean(typed.trim());
  if (table.byCloseness) table.rows = closestFirst(table.rows, typed);
  table.entered = null;
  for (const column of COLUMNS) column.header.ariaSort = null;
  if (!table.byCloseness) table.column.header.ariaSort = table.descending ? "descending" : "ascending";
  $("count").textContent = `${table.rows.length} of ${layers.length}`;
  drawPage(0);
}

function drawPage(first) {
  const [body, shown] = [$("layers").tBodies[0], table.rows.slice(first, first + PAGE_ROWS)];
  table.first = first;
  body.replaceChildren();
  for (const layer of shown) drawRow(body, layer);
  $("pager").hidden = table.rows.length <= PAGE_ROWS;
  $("page").textContent = `rows ${first + 1} to ${first + shown.length}`;
  $("earlier").disabled = first === 0;
  $("later").disabled = first + PAGE_ROWS >= table.rows.length;
  $("scroller").scrollTop = 0;
}

function drawRow(body, layer) {
  const row = add(body, "tr", { class: `layer ${layer.tone}`, "aria-selected": layer === chosen });
  row.onclick = () => reveal(layer);
  for (const column of COLUMNS) {
    const cell = add(row, "td", { class: styleOf(column) }, column.text?.(layer) ?? "");
    if (column.text) continue;
    addName(cell, shortName(layer));
    // A narrow screen has no room for these columns, and shows them under the name.
    cell.dataset.more = COLUMNS.filter(({ wide, number }) => wide && !number).map(({ text }) => text(layer)).join(" · ");
  }
}

// A filter gives way to a choice that it would hide.
function markTable() {
  if (!table.rows.includes(chosen)) {
    [$("filter").value, $("only-over").checked] = ["", false];
    listRows();
  }
  const at = table.rows.indexOf(chosen);
  if (at < table.first || at >= table.first + PAGE_ROWS) drawPage(at - (at % PAGE_ROWS));
  const body = $("layers").tBodies[0];
  body.querySelector("[aria-selected='true']")?.setAttribute("aria-selected", false);
  body.rows[at - table.first].ariaSelected = true;
  keepInView($("scroller"), body.rows[at - table.first], $("layers").tHead.offsetHeight);
}

function startTable() {
  for (const column of COLUMNS) {
    column.header = add($("layers").tHead.rows[0], "th", { class: styleOf(column) });
    add(column.header, "button", {}, column.label).onclick = () => {
      const worstFirst = Boolean(column.number) && column.key !== "index";
      table.descending = table.column === column && !table.byCloseness ? !table.descending : worstFirst;
      table.column = column;
      table.byCloseness = false;
      listRows();
    };
  }
  $("only-over").oninput = listRows;
  $("filter").oninput = () => {
    table.byCloseness = true;
    listRows();
  };
  $("filter").onkeydown = (event) => {
    if (event.key !== "Enter" || !table.rows.length) return;
    const goesOn = table.entered === chosen; // else the first row is meant, even if it is chosen already
    table.entered = table.rows[goesOn ? (table.rows.indexOf(chosen) + 1) % table.rows.length : 0];
    reveal(table.entered);
  };
  $("scroller").onkeydown = (event) => {
    if (event.target !== $("scroller") || !table.rows.length) return;
    const layer = moved(event, table.rows, chosen, ["ArrowUp", "ArrowDown"]);
    if (layer) choose(layer);
    else if (event.key === "Enter") reveal(table.rows.includes(chosen) ? chosen : table.rows[0]);
  };
  $("earlier").onclick = () => drawPage(table.first - PAGE_ROWS);
  $("later").onclick = () => drawPage(table.first + PAGE_ROWS);
  listRows();
  views.push(markTable);
}
