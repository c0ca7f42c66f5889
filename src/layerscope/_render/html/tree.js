// The rows of one model or run, and which of them are chosen. All three views read this.

/** Turns columns into rows, and links them into a tree under one `top` row that sums them all. */
function linkTree(data) {
  function Row(index, parent) { this.index = index; this.parent = parent; this.children = []; }
  for (const [key, cells] of Object.entries(data.columns)) { // copying the cells would take longer
    Object.defineProperty(Row.prototype, key, { get() { return cells[this.index]; } });
  }
  const roots = [], open = [];
  const rows = data.columns.depth.map((depth, index) => {
    const row = new Row(index, open[depth - 1]);
    (row.parent?.children ?? roots).push(row);
    return (open[depth] = row);
  });
  let top = roots[0];
  if (roots.length > 1) {
    top = { label: "all kernels", children: roots };
    for (const key of [...Object.keys(METRICS), "flops"]) top[key] = sum(roots, key);
    for (const root of roots) root.parent = top;
  }
  return { ...data, rows, roots, top };
}

const fullName = (row) => (row.own ? `${row.path || ""} ${row.label}`.trim() : row.path || row.label || "");

/** A block that has only a number, as in a Sequential, is named with its parent. */
const shortName = (row) => (/^\d+$/.test(row.label) && row.parent?.depth ? `${row.parent.label}.${row.label}` : row.label || "");

/** `rows` are the chosen rows, and `around` are the rows that contain them. */
function makeChoice(chosen) {
  const rows = new Set(chosen), around = new Set();
  for (const row of rows) {
    for (let at = row.parent; at && !around.has(at); at = at.parent) around.add(at);
  }
  return { rows, around };
}

function isInside(row, rows) {
  for (let at = row; at; at = at.parent) if (rows.has(at)) return true;
  return false;
}

/** Describes rows, or nodes of the graph, in one line. */
function describe(rows, tree) {
  const [first] = rows, single = rows.length === 1 ? first : {};
  const measure = (metric, unit) => {
    const value = sum(rows, metric), total = amount(tree.top, metric);
    return value && `${METRICS[metric].show(value)}${unit} (${show.percent(value / (total || value))})`;
  };
  return [
    rows.length === 1 ? fullName(first) : `${show.exact(rows.length)} layers`,
    single.type, single.settings, single.output && `output ${single.output}`,
    measure("time", ""), single.fused && `fused into ${single.fused}`, measure("predicted", " predicted"),
    measure("cycles", " cycles"), measure("macs", " MACs"), measure("params", " parameters"),
    single.precision, single.unit, single.error && `adds an error of ${show.error(single.error)}`,
  ].filter(Boolean).join(" · ");
}
