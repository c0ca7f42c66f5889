// Draws the layer table. A long table holds only the rows in view, so its size costs nothing.
// The table is one tab stop, and the arrow keys move a cursor in it, so no redraw loses focus.

const ROW_HEIGHT = 28, DRAWN_ROWS = 40, SPARE_ROWS = 10, MAX_WHOLE_TABLE = 150;
const COLUMNS = [
  { key: "label", title: "Layer" },
  { key: "time", title: "Time", show: show.duration, adds: true },
  { key: "predicted", title: "Predicted", show: show.duration, adds: true },
  { key: "cycles", title: "Cycles", show: show.exact, adds: true },
  { key: "error", title: "Own error", show: show.error },
  { key: "type", title: "Type" },
  { key: "macs", title: "MACs", show: show.exact, adds: true, counted: true },
  { key: "params", title: "Params", show: show.exact, adds: true },
  { key: "output", title: "Output" },
  { key: "rate", title: "GFLOP/s", show: show.rate },
  { key: "settings", title: "Settings" },
  { key: "input", title: "Input" },
  { key: "flops", title: "FLOPs", show: show.exact, adds: true, counted: true },
  { key: "memory", title: "Written", show: show.size, adds: true },
  { key: "precision", title: "Precision", ifVaried: true },
  { key: "unit", title: "Unit", ifVaried: true },
];

const COLUMN_NOTES = {
  own: "A name in brackets is an operator that its layer runs itself.",
  fused: "The time of a fused layer is in another layer's kernel.",
  error: "A block shows the largest error inside it.",
};

function usedColumns({ columns }) {
  const isVaried = (cells) => new Set(cells).add(0).size > 2;
  return COLUMNS.filter(({ key, ifVaried }) => key in columns && (!ifVaried || isVaried(columns[key])));
}

/** A ranking holds only rows that don't contain each other, so that their shares add up. */
function rankedRows(row) {
  const isBlock = row.children.some((child) => !child.own) || !row.depth;
  return isBlock && row.children.length ? row.children.flatMap(rankedRows) : [row];
}

/** Returns the open part of the tree, or a flat list when it is sorted or searched. */
function listRows({ tree, sort, query, collapsed, isPrinting }) {
  if (!sort && !query) {
    const listed = [];
    const visit = (row) => {
      listed.push(row);
      if (isPrinting || !collapsed.has(row)) row.children.forEach(visit);
    };
    tree.roots.forEach(visit);
    return listed;
  }
  const rows = (sort ? tree.roots.flatMap(rankedRows) : tree.rows)
    .filter((row) => `${fullName(row)} ${row.type || ""}`.toLowerCase().includes(query));
  if (!sort) return rows;
  const { column: { key, show: isNumber }, direction } = sort;
  const text = key === "label" ? fullName : (row) => row[key] || "", { compare } = new Intl.Collator("en", { numeric: true });
  return rows.sort((a, b) => direction * (isNumber ? amount(a, key) - amount(b, key) : compare(text(a), text(b))));
}

/** Opens the blocks around the chosen rows, and drops a search or a ranking that hides them. */
function revealInTable(state) {
  const { choice } = state, isChosen = (row) => choice.rows.has(row);
  if (!choice.rows.size) return;
  for (const row of choice.around) state.collapsed.delete(row);
  if (listRows(state).filter(isChosen).length < choice.rows.size) {
    state.query = $("#search").value = "";
    if (!listRows(state).some(isChosen)) state.sort = null;
  }
  state.cursor = listRows(state).find(isChosen) ?? state.cursor;
  state.mustScrollTable = true;
}

function drawTable(state) {
  const { tree, sort, query } = state, frame = $("#layers .scroll");
  state.listed = listRows(state);
  state.shareOf = sort?.column.adds ? sort.column : state.columns.find((column) => column.adds);
  const focused = document.activeElement.closest("#layers th")?.dataset.key;
  $("#layers thead").replaceChildren(html("tr", {}, state.columns.flatMap((column) => headings(state, column))));
  $(`#layers th[data-key="${focused}"] button`)?.focus({ preventScroll: true });
  $("#layers table").ariaRowCount = state.listed.length + 1;
  $("#count").textContent = `${show.exact(state.listed.length)} of ${show.exact(tree.rows.length)} rows. ` + (
    sort ? "A sorted table leaves out the blocks, so that the shares add up."
      : query ? "These match the search." : "A row includes the rows inside it.") +
    Object.entries(COLUMN_NOTES).map(([key, note]) => (key in tree.columns ? ` ${note}` : "")).join("");
  drawRows(state);
  if (state.mustScrollTable) {
    const top = state.listed.indexOf(state.cursor) * ROW_HEIGHT;
    if (top < frame.scrollTop || top > frame.scrollTop + frame.clientHeight - 3 * ROW_HEIGHT) scrollTable(state, top - 3 * ROW_HEIGHT);
  }
  state.mustScrollTable = false;
}

function scrollTable(state, top) {
  $("#layers .scroll").scrollTop = state.tableTop = top;
  drawRows(state);
}

/** Changes what the table lists, and shows its first row. */
function relist(state, changes) {
  Object.assign(state, changes, { cursor: null, tableTop: 0 });
  $("#layers .scroll").scrollTop = 0;
  drawTable(state);
}

function headings(state, column) {
  const first = column.show ? -1 : 1, direction = state.sort?.column === column ? state.sort.direction : 0;
  const next = direction === -first ? null : { column, direction: direction ? -first : first };
  const heading = html("th", {
    class: column.show && "number", scope: "col", "data-key": column.key,
    "aria-sort": ["descending", undefined, "ascending"][direction + 1],
  }, [button({}, [column.title], () => relist(state, { sort: next }))]);
  return column === state.shareOf ? [heading, html("th", { class: "number", scope: "col" }, ["Share"])] : [heading];
}

function drawRows(state) {
  const { listed } = state, isWhole = state.isPrinting || listed.length <= MAX_WHOLE_TABLE;
  const inView = isWhole ? 0 : Math.floor(state.tableTop / ROW_HEIGHT);
  const start = Math.max(0, Math.min(inView - SPARE_ROWS, listed.length - DRAWN_ROWS));
  const drawn = isWhole ? listed : listed.slice(start, start + DRAWN_ROWS), body = html("tbody");
  const spacer = (rows) => rows && body.append(
    html("tr", { class: "spacer", "aria-hidden": true }, [html("td", { style: `height:${rows * ROW_HEIGHT}px` })]));
  spacer(start);
  drawn.forEach((row, index) => body.append(tableRow(state, row, start + index)));
  spacer(listed.length - start - drawn.length);
  $("#layers tbody").replaceWith(body);
  $("#layers table").ariaActiveDescendantElement = $("#layers .cursor");
}

const opens = (state, row) => !state.sort && !state.query && row.children.length > 0;

function tableRow(state, row, index) {
  const isFlat = state.sort || state.query;
  const name = html("td", { title: fullName(row), style: isFlat ? undefined : `padding-left:${row.depth * 14}px` }, [
    html("div", { class: row.own ? "name own" : "name" }, [
      html("span", { class: isFlat ? "" : "toggle", "aria-hidden": true }),
      html("span", { class: isFlat ? "label whole" : "label" }, [html("bdi", {}, [isFlat ? fullName(row) : row.label || ""])]),
    ]),
  ]);
  return html("tr", {
    class: row === state.cursor ? "cursor" : undefined, "data-row": row.index,
    "aria-rowindex": index + 2, "aria-level": isFlat ? 1 : row.depth + 1, "aria-selected": state.choice.rows.has(row),
    "aria-expanded": opens(state, row) ? state.isPrinting || !state.collapsed.has(row) : undefined,
  }, [name, ...state.columns.slice(1).flatMap((column) => cells(state, row, column))]);
}

function cells(state, row, column) {
  const { key, show: text, counted } = column, value = row[key];
  if (!text) return [html("td", {}, [value || ""])];
  const bound = counted && row.uncounted ? (value ? "≥" : "?") : "";
  const cell = key === "time" && row.fused
    ? html("td", { class: "number own", title: `Fused into ${row.fused}` }, ["fused"])
    : html("td", { class: "number" }, [bound + (value ? text(value) : "")]);
  if (column !== state.shareOf) return [cell];
  const share = amount(row, key) / (amount(state.tree.top, key) || Infinity);
  return [cell, html("td", { class: "number share", style: `--share:${100 * share}%` }, [share ? show.percent(share) : ""])];
}

function onTableClick(state, event) {
  const row = state.tree.rows[event.target.closest("[data-row]")?.dataset.row];
  if (!row || !getSelection().isCollapsed) return;
  state.cursor = row;
  if (!event.target.matches(".toggle") || !opens(state, row)) return choose(state.choice.rows.has(row) ? [] : [row], "table");
  if (!state.collapsed.delete(row)) state.collapsed.add(row);
  drawTable(state);
}

function onTableKey(state, event) {
  const { listed, collapsed } = state, at = listed.indexOf(state.cursor), row = listed[at];
  const moveTo = (index) => { state.cursor = listed[Math.max(0, Math.min(index, listed.length - 1))]; };
  const canToggle = row && opens(state, row);
  const action = {
    ArrowDown: () => moveTo(at + 1), ArrowUp: () => moveTo(at - 1), Home: () => moveTo(0), End: () => moveTo(Infinity),
    PageDown: () => moveTo(at + 15), PageUp: () => moveTo(at - 15),
    ArrowRight: canToggle && collapsed.has(row) && (() => collapsed.delete(row)),
    ArrowLeft: canToggle && !collapsed.has(row) && (() => collapsed.add(row)),
    Enter: row && (() => choose([row], "table")), " ": row && (() => choose([row], "table")),
  }[event.key];
  if (!action || event.target !== event.currentTarget) return;
  event.preventDefault();
  action();
  state.mustScrollTable = true;
  drawTable(state);
}

function connectTable(state) {
  const collapseFrom = (depth) => relist(state, {
    collapsed: new Set(state.tree.rows.filter((row) => row.depth >= depth)), sort: null, query: ($("#search").value = ""),
  });
  $("#expand").addEventListener("click", () => collapseFrom(Infinity));
  $("#collapse").addEventListener("click", () => collapseFrom(state.tree.layered ? 1 : 0));
  $("#search").addEventListener("input", ({ target }) => relist(state, { query: target.value.trim().toLowerCase() }));
  $("#layers .scroll").addEventListener("scroll", ({ target }) => {
    state.tableTop = target.scrollTop;
    if (state.listed.length > MAX_WHOLE_TABLE) drawRows(state);
  });
  $("#layers table").addEventListener("click", (event) => onTableClick(state, event));
  $("#layers table").addEventListener("keydown", (event) => onTableKey(state, event));
}
