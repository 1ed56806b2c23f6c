// The page uses no history, storage or link of its own, so it also works in a sandboxed frame.
startPlot();
startDetail();
startTree();
startTable();
drawPlot();
choose();
for (const button of document.querySelectorAll("[data-layer]")) button.onclick = () => reveal(layers[button.dataset.layer]);

let drawnWidth = $("explorer").clientWidth;
new ResizeObserver(() => {
  if (drawnWidth === $("explorer").clientWidth) return;
  drawnWidth = $("explorer").clientWidth;
  requestAnimationFrame(() => {
    drawPlot();
    drawDetail();
  });
}).observe($("explorer"));
