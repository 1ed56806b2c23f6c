// The module tree. It is one stop for the Tab key; a branch is built when it is first opened.
const moduleOf = new Map(); // by its path
const moduleAt = new WeakMap(); // by its row

function gatherModules() {
  const make = (name, path, parent, worst) => {
    moduleOf.set(path, { name, path, parent, worst, children: [] });
    parent?.children.push(moduleOf.get(path));
  };
  make(data.words.model, "", null, worstOf(layers));
  for (const layer of layers) {
    for (const module of layer.modules.filter(Boolean)) {
      let node = moduleOf.get("");
      for (const part of module.split(".").filter(Boolean)) {
        const path = node.parent ? `${node.path}.${part}` : part;
        if (!moduleOf.has(path)) make(part, path, node, layer);
        node = moduleOf.get(path);
        if (isWorse(layer, node.worst)) node.worst = layer;
      }
    }
  }
}

function drawModule(parent, node, level) {
  const attributes = { class: `module ${node.worst.tone}`, role: "treeitem", tabindex: -1, "aria-level": level, title: node.path };
  node.row = add(parent, "div", attributes);
  moduleAt.set(node.row, node);
  node.toggle = add(node.row, "span", { class: "toggle", "aria-hidden": true });
  add(node.row, "span", { class: "name" }, node.name);
  add(node.row, "span", { class: "number" }, node.worst.text.error);
  node.row.onclick = (event) => {
    focusModule(node);
    if (event.target === node.toggle && node.branch) setOpen(node, node.branch.hidden);
    else reveal(node.worst);
  };
  if (!node.children.length) return;
  node.branch = add(parent, "div", { class: "children", role: "group" });
  setOpen(node, !node.parent || node.parent.children.length === 1);
}

function setOpen(node, open) {
  if (open && !node.branch.firstChild) {
    for (const child of node.children) drawModule(node.branch, child, Number(node.row.ariaLevel) + 1);
  }
  node.branch.hidden = !open;
  node.toggle.textContent = open ? "▾" : "▸";
  node.row.ariaExpanded = open;
}

function openTo(node) {
  if (!node.parent) return;
  openTo(node.parent);
  setOpen(node.parent, true);
}

function setTabStop(node) {
  $("tree").querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  node.row.tabIndex = 0;
}

function focusModule(node) {
  setTabStop(node);
  node.row.focus();
}

function markTree() {
  for (const row of $("tree").querySelectorAll("[aria-selected]")) row.ariaSelected = null;
  const nodes = chosen.modules.map((module) => moduleOf.get(module)).filter(Boolean);
  for (const node of nodes) {
    openTo(node);
    node.row.ariaSelected = true;
  }
  const shown = nodes[0] ?? moduleOf.get("");
  if (!$("tree").contains(document.activeElement)) setTabStop(shown);
  keepInView($("tree"), shown.row);
}

function onTreeKey(event) {
  const node = moduleAt.get(event.target);
  if (!node) return;
  const visible = [...$("tree").querySelectorAll(".module")].filter((row) => row.offsetParent);
  const open = node.branch && !node.branch.hidden;
  const actions = {
    ArrowRight: () => node.branch && (open ? focusModule(node.children[0]) : setOpen(node, true)),
    ArrowLeft: () => (open ? setOpen(node, false) : focusModule(node.parent ?? node)),
    Enter: () => choose(node.worst),
    " ": () => choose(node.worst),
  };
  const row = moved(event, visible, node.row, ["ArrowUp", "ArrowDown"]);
  if (row) focusModule(moduleAt.get(row));
  if (event.key in actions && !event.altKey) {
    event.preventDefault();
    actions[event.key]();
  }
}

function startTree() {
  gatherModules();
  $("modules").hidden = moduleOf.size === 1; // a dump may name none
  drawModule($("tree"), moduleOf.get(""), 1);
  $("tree").onkeydown = onTreeKey;
  views.push(markTree);
}
