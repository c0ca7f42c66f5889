// Draws one group of the graph. Its layout was computed when the page was written.

const NODE = { width: 164, height: 40 }, GRID = { x: 184, y: 74 }, GRAPH_MARGIN = 14, ARC = 130;
const COLOURINGS = {
  time: METRICS.time,
  predicted: METRICS.predicted,
  macs: METRICS.macs,
  error: { title: "Error", show: show.error },
  precision: { title: "Precision", order: ["float32", "float16", "int8", "int4", "bfloat16", "int16", "int64"] },
  unit: { title: "Compute unit", order: ["NPU", "CPU", "GPU", "DSP"] },
};

/** Returns the groups in which each row has a node. It is computed at the first choice. */
function groupsOfRow(tree, row) {
  if (!tree.groupsByRow) {
    tree.groupsByRow = tree.rows.map(() => []);
    tree.graph.groups.forEach((group, index) => {
      for (const node of group.nodes) tree.groupsByRow[node.row]?.push(index);
    });
  }
  return tree.groupsByRow[row.index] ?? [];
}

/** Returns the row itself, or the nearest row around it that has a node. */
function drawnRow(tree, row) {
  return !row || groupsOfRow(tree, row).length ? row : drawnRow(tree, row.parent);
}

/** Returns the indices of the groups that lead to one, the outermost first. */
function pathTo({ groups }, index) {
  return index === null ? [] : [...pathTo({ groups }, groups[index].parent), index];
}

function chosenPaths({ tree, choice }) {
  const rows = [...choice.rows].map((row) => drawnRow(tree, row)).filter(Boolean);
  const paths = rows.map((row) => groupsOfRow(tree, row).map((group) => pathTo(tree.graph, group)));
  return { rows: new Set(rows), first: paths.map(([path]) => path), groups: new Set(paths.flat(2)) };
}

/** Opens the innermost group that holds all the chosen rows. */
function revealInGraph(state) {
  const { first } = chosenPaths(state);
  const shared = first[0]?.findLast((group, depth) => first.every((path) => path[depth] === group));
  state.group = shared ?? state.group;
  state.mustScrollGraph ||= first.length > 0;
}

/** A node holds only the figures in which it differs from its row. */
const withRow = (node, row = {}) => Object.create(row, Object.getOwnPropertyDescriptors(node));

function nodeColours(nodes, key) {
  const { order, show: text } = COLOURINGS[key] ?? {};
  if (!text) {
    const colours = nodes.map((node) => (node[key] ? listedColour(node[key], order) : ["", "var(--card)"]));
    return { fills: colours.map(([, colour]) => colour), key: colours, notes: [] };
  }
  const most = largest(nodes.map((node) => amount(node, key)));
  const fills = nodes.map((node) => `color-mix(in oklab, var(--hot) ${(100 * amount(node, key)) / (most || 1)}%, var(--card))`);
  return { fills, key: [], notes: most > 0 ? [html("span", {}, ["0", html("i", { class: "ramp" }), text(most)])] : [] };
}

/** Returns the SVG path of an edge, and the point for its label. */
function edgePath(points, isArc) {
  const [start, next] = points, end = points.at(-1), bow = isArc ? ARC : 0;
  const curves = points.slice(1).map(({ x, y }, index) => {
    const from = points[index], turn = isArc ? GRID.y / 4 : (y - from.y) / 2;
    return `C${from.x + bow} ${from.y + turn} ${x + bow} ${y - turn} ${x} ${y}`;
  });
  const label = isArc ? { x: start.x + NODE.width / 2, y: start.y + 12 } : { x: (start.x + next.x) / 2, y: (start.y + next.y) / 2 };
  return { line: `M${start.x} ${start.y}${curves.join("")}`, head: `M${end.x} ${end.y}l-4 -7h8z`, label };
}

function drawEdges(group, layout, nodes, at) {
  const lines = [], labels = new Map(), joins = [], half = NODE.height / 2;
  let right = 0;
  group.edges.forEach(([from, to, shape], index) => {
    const [source, target] = [at(layout[0][from]), at(layout[0][to])], bends = layout[1][index].map(at);
    const isArc = !bends.length && Math.round((target.y - source.y) / GRID.y) !== 1;
    const passes = bends.flatMap(({ x, y }) => [{ x, y: y - half }, { x, y: y + half }]);
    const { line, head, label } = edgePath([{ ...source, y: source.y + half }, ...passes, { ...target, y: target.y - half }], isArc);
    right = largest([right, ...bends.map(({ x }) => x), isArc ? Math.max(source.x, target.x) + ARC : 0]);
    lines.push(svg("path", { d: line, class: isArc ? "edge arc" : "edge" }), svg("path", { d: head, class: "head" }));
    if (!labels.has(`${from} ${shape}`)) labels.set(`${from} ${shape}`, svg("text", { x: label.x + 6, y: label.y + 2 }, [shape]));
    if (nodes[from].fusion !== undefined && nodes[from].fusion === nodes[to].fusion) joins.push(line);
  });
  return { lines: [...lines, ...labels.values()], joins, right };
}

/** Outlines the nodes and edges of each fused kernel: a wide stroke, with a narrower one on top. */
function drawFusions(nodes, centres, joins) {
  const boxes = centres.filter((_, index) => nodes[index].fusion !== undefined).map(({ x, y }) =>
    `M${x - NODE.width / 2} ${y - NODE.height / 2}h${NODE.width}v${NODE.height}h${-NODE.width}z`);
  return boxes.length ? ["outer", "inner"].flatMap((side) => [
    svg("path", { d: boxes.join(""), class: `fusion ${side}` }),
    svg("path", { d: joins.join(""), class: `fusion join ${side}` }),
  ]) : [];
}

function nodeButton(state, node, marks, style) {
  if (node.port) return html("div", { class: "node port", style, title: node.label }, [node.label]);
  const { tree, colouring } = state, text = COLOURINGS[colouring]?.show ?? String;
  const value = node[colouring] ? text(node[colouring]) : colouring === "time" && node.fusion !== undefined && "fused";
  const row = tree.rows[node.row], isChosen = marks.rows.has(row), isGroup = node.inner !== undefined;
  const mark = isChosen ? " chosen" : marks.groups.has(node.inner) ? " holding" : "";
  const open = () => {
    if (isGroup) Object.assign(state, { group: node.inner, mustScrollGraph: true });
    choose(row ? [row] : [], "graph");
  };
  const lines = [html("b", {}, [shortName(node)]), html("span", {}, [[value, node.type].filter(Boolean).join(" · ")])];
  return withTip(button({ class: `node${isGroup ? " group" : ""}${mark}`, style, tabindex: -1 }, lines, open),
    () => describe([node], tree));
}

function drawGraph(state) {
  const { tree } = state, { groups, layouts } = tree.graph, group = groups[state.group];
  const layout = layouts[group.layout], nodes = group.nodes.map((node) => withRow(node, tree.rows[node.row]));
  const at = ([column, row]) =>
    ({ x: GRAPH_MARGIN + NODE.width / 2 + column * GRID.x, y: GRAPH_MARGIN + NODE.height / 2 + row * GRID.y });
  const centres = layout[0].map(at), edges = drawEdges(group, layout, nodes, at);
  const width = largest([edges.right + 70, ...centres.map(({ x }) => x + NODE.width / 2 + GRAPH_MARGIN)]);
  const height = largest([0, ...centres.map(({ y }) => y + NODE.height / 2 + GRAPH_MARGIN)]);
  const marks = chosenPaths(state), { fills, key, notes } = nodeColours(nodes, state.colouring);
  const buttons = nodes.map((node, index) => nodeButton(state, node, marks,
    `left:${centres[index].x - NODE.width / 2}px;top:${centres[index].y - NODE.height / 2}px;--fill:${fills[index]}`));
  const fusions = drawFusions(nodes, centres, edges.joins);
  const holder = $("#graph .picture"), frame = holder.parentElement;
  const fit = Math.min(1, state.graphWidth / width);
  const zoom = state.isPrinting ? Math.min(fit, 0.7) : Math.max(fit, 0.7) * state.graphZoom;
  Object.assign(holder.style, { width: `${width}px`, height: `${height}px`, zoom });
  const current = buttons.find((node) => node.matches(".chosen, .holding"));
  replacePicture(holder, [svg("svg", { width, height, "aria-hidden": true }, [...fusions, ...edges.lines]), ...buttons], current);
  if (state.mustScrollGraph && centres.length) {
    const { x, y } = centres[Math.max(0, buttons.indexOf(current))];
    requestAnimationFrame(() => frame.scrollTo(x * zoom - frame.clientWidth / 2, y * zoom - frame.clientHeight / 2));
  }
  state.mustScrollGraph = false;
  if (fusions.length) notes.push(html("span", {}, [html("i", { class: "fused" }), "one fused kernel"]));
  $("#graph .legend").replaceWith(legend(key, ...notes));
  press($("#colourings"), state.colouring);
  drawGraphPath(state);
}

function drawGraphPath(state) {
  const { graph, rows } = state.tree;
  drawPath($("#graph .path"), pathTo(graph, state.group).map((index) => {
    const node = graph.groups[graph.groups[index].parent]?.nodes.find(({ inner }) => inner === index);
    const row = rows[node?.row];
    return [node ? node.label ?? row.label : "Whole model", () => {
      Object.assign(state, { group: index, mustScrollGraph: true });
      choose(row ? [row] : [], "graph");
    }];
  }));
}
