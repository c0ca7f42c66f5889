// Holds the page's state and connects its parts.

const DATA = JSON.parse($("#data").textContent);
const PRINT_WIDTH = 680; // an A4 or Letter page, less its margins
const state = { isPrinting: false, graphZoom: 1, tableTop: 0 };

/** Chooses rows in all the views. Each view but `origin` moves to show them. */
function choose(rows, origin, finding = null) {
  state.choice = makeChoice(rows);
  if (origin !== "icicle") revealInIcicle(state);
  if (origin !== "table") revealInTable(state);
  if (origin !== "graph" && state.tree.graph) revealInGraph(state);
  for (const node of document.querySelectorAll(".finding button")) node.ariaPressed = node === finding;
  for (const node of document.querySelectorAll(".choice")) {
    node.firstElementChild.textContent = rows.length ? describe(rows, state.tree) : "";
  }
  $("#tip").hidden = true;
  drawViews();
}

function drawViews() {
  state.width = state.isPrinting ? PRINT_WIDTH : $("#icicle .picture").clientWidth;
  state.graphWidth = state.isPrinting ? PRINT_WIDTH : $("#graph .scroll").clientWidth - 16;
  drawIcicle(state);
  if (state.tree.graph) drawGraph(state);
  drawTable(state);
}

/** Starts with what the report is about: the errors, the times, or which layers are quantised. */
function firstColouring({ columns, top }, colourings) {
  if (columns.error) return "error";
  return top.precision === "mixed" && !columns.time ? "precision" : colourings[0];
}

function showTree(index) {
  const tree = linkTree(DATA.trees[index]), perDepth = [];
  for (const depth of tree.columns.depth) perDepth[depth] = (perDepth[depth] ?? 0) + 1;
  let open = 1, listed = perDepth[0] + perDepth[1];
  while ((listed += perDepth[open + 1]) <= MAX_WHOLE_TABLE) open += 1;
  const metrics = Object.keys(METRICS).filter((metric) => tree.top[metric]);
  const colourings = Object.keys(COLOURINGS).filter((key) => key in tree.columns);
  Object.assign(state, {
    index, tree, metrics, metric: metrics[0] ?? "time", columns: usedColumns(tree),
    group: 0, mustScrollGraph: true, colouring: firstColouring(tree, colourings),
    collapsed: new Set(tree.rows.filter((row) => row.children.length && row.depth >= open)),
    sort: null, query: ($("#search").value = ""), cursor: null,
  });
  drawSwitch($("#metrics"), metrics.map((key) => [key, METRICS[key].title]), (metric) => {
    const zoom = state.zoom.filter((block, level) => !level || (!block.bundled && block[metric]));
    drawIcicle(Object.assign(state, { metric, zoom }));
  });
  drawSwitch($("#colourings"), colourings.map((key) => [key, COLOURINGS[key].title]),
    (colouring) => drawGraph(Object.assign(state, { colouring })));
  $("#graph").hidden = !tree.graph;
  if ($("#tree")) $("#tree").selectedIndex = index;
  choose([]);
}

function chooseFinding(node) {
  if (node.ariaPressed === "true") return choose([]);
  const { finding } = node.dataset, index = DATA.trees.findIndex((tree) => finding in tree.findings);
  if (index !== state.index) showTree(index);
  choose(state.tree.findings[finding].map((row) => state.tree.rows[row]), "finding", node);
  $("#icicle").scrollIntoView();
}

/** Chooses a layer of the first model, as the chart of errors asks. */
function chooseLayer(path) {
  if (!DATA.trees.length) return;
  if (state.index) showTree(0);
  choose(state.tree.rows.filter((row) => !row.own && fullName(row) === path), "chart");
}

function connectViews() {
  const zoomGraph = (factor) => () => {
    state.graphZoom = Math.max(0.3, Math.min(2, state.graphZoom * factor));
    drawGraph(Object.assign(state, { mustScrollGraph: true }));
  };
  connectTable(state);
  for (const picture of document.querySelectorAll(".picture")) moveWithArrows(picture);
  for (const node of document.querySelectorAll(".finding button")) node.addEventListener("click", () => chooseFinding(node));
  $("#zoom-in").addEventListener("click", zoomGraph(1.25));
  $("#zoom-out").addEventListener("click", zoomGraph(0.8));
  $("#tree")?.addEventListener("change", ({ target }) => showTree(target.selectedIndex));
  $("#explorer").addEventListener("keydown", ({ key }) => key === "Escape" && choose([]));
  showTree(0);
}

function drawCharts() {
  for (const chart of DATA.charts) {
    const holder = $(`#${chart.id} .chart`);
    CHARTS[chart.type](holder, state.isPrinting ? PRINT_WIDTH : holder.clientWidth, chart);
  }
}

function redraw() {
  drawCharts();
  if (state.tree) drawViews();
}

/** Paper can't scroll or unfold, so a printed page gets every row and every folded part. */
function setPrinting(isPrinting) {
  if (isPrinting === state.isPrinting) return;
  if (isPrinting) state.unfolded = document.querySelectorAll("details:not([open])");
  for (const details of state.unfolded) details.open = isPrinting;
  state.isPrinting = isPrinting;
  redraw();
}

$("#theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) redraw(); // a phone also resizes while it scrolls
  drawnWidth = innerWidth;
});
addEventListener("scroll", () => { $("#tip").hidden = true; });
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
document.querySelectorAll("table.sortable").forEach(makeSortable);
drawCharts();
if (DATA.trees.length) connectViews();
