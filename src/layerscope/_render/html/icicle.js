// Draws the tree as nested bars. Each bar is as wide as its share of the chosen measure.

const BLOCK_HEIGHT = 28, MAX_LEVELS = 8, MIN_BLOCK_WIDTH = 3, MAX_SIBLINGS = 100, RANGE = 40;

/** A bundle is a block that stands for several rows, and is not a layer itself. */
function bundle(label, children, metric) {
  const kind = children.every((child) => child.kind === children[0].kind) ? children[0].kind : 0;
  return { label, children, kind, bundled: true, [metric]: sum(children, metric) };
}

/** Returns a block's parts. Too many are bundled by type, and then by size. */
function partsOf(block, metric) {
  block.parts ??= {};
  return (block.parts[metric] ??= bundleParts(block.children.filter((row) => row[metric]), block, metric));
}

function bundleParts(rows, block, metric) {
  if (rows.length <= MAX_SIBLINGS) return rows;
  const largestFirst = (a, b) => amount(b, metric) - amount(a, metric);
  if (!block.bundled) {
    return [...Map.groupBy(rows, (row) => row.type || "other")].map(([type, members]) =>
      bundle(`${show.exact(members.length)} × ${type}`, members.sort(largestFirst), metric)).sort(largestFirst);
  }
  let size = RANGE;
  while (rows.length > size * RANGE) size *= RANGE;
  return Array.from({ length: Math.ceil(rows.length / size) }, (_, index) => {
    const members = rows.slice(index * size, (index + 1) * size);
    return bundle(`${members[0].label} and ${show.exact(members.length - 1)} more`, members, metric);
  });
}

const isChosen = (block, choice) =>
  (block.bundled ? block.children.every((row) => isChosen(row, choice)) : isInside(block, choice.rows));
const holdsChosen = (block, choice) => (block.bundled
  ? block.children.some((row) => holdsChosen(row, choice))
  : choice.rows.has(block) || choice.around.has(block));

/** Zooms out to show the chosen rows, and zooms in again if they would be too thin to see. */
function revealInIcicle(state) {
  const { tree, choice } = state, rows = [...choice.rows];
  if (!sum(rows, state.metric)) state.metric = state.metrics.find((key) => sum(rows, key)) ?? state.metric;
  state.zoom = [tree.top];
  const value = sum(rows, state.metric);
  while (value && rows.length === 1 && value < amount(state.zoom.at(-1), state.metric) / MAX_SIBLINGS) {
    const next = partsOf(state.zoom.at(-1), state.metric).find((part) => holdsChosen(part, choice));
    if (!next) break;
    state.zoom.push(next);
  }
}

function drawIcicle(state) {
  const { metric, tree, choice, zoom } = state, holder = $("#icicle .picture");
  const total = amount(tree.top, metric), thinnest = MIN_BLOCK_WIDTH / state.width;
  const isFading = sum([...choice.rows], metric) > 0, blocks = [], colours = [];
  let levels = 0, current;

  const open = (trail) => {
    const block = trail.at(-1);
    if (partsOf(block, metric).length) state.zoom = trail;
    choose(block.bundled || block === tree.top ? [] : [block], "icicle");
  };

  function add(trail, left, share, isLast) {
    const block = trail.at(-1), value = amount(block, metric), level = trail.length - zoom.length;
    const figures = `${METRICS[metric].show(value)} (${show.percent(value / total)})`;
    const name = `${fullName(block)} · ${figures}`, colour = kindColour(block.kind);
    const isLit = !isFading || isChosen(block, choice), isNarrow = share * state.width < 30;
    const marks = {
      narrow: isNarrow, faded: !isLit, chosen: choice.rows.has(block),
      holding: !isLit && isLast && holdsChosen(block, choice),
    };
    const node = button({
      class: ["block", ...Object.keys(marks).filter((mark) => marks[mark])].join(" "),
      style: `left:${100 * left}%;width:${100 * share}%;top:${level * BLOCK_HEIGHT}px;--fill:${colour[1]}`,
      tabindex: -1, "aria-label": name,
    }, isNarrow ? [] : [level ? `${shortName(block)} · ${figures}` : name], () => open(trail));
    if (marks.chosen) current ??= node;
    blocks.push(withTip(node, () => (block.bundled ? name : describe([block], tree))));
    colours.push(colour);
    levels = Math.max(levels, level + 1);
  }

  function place(trail, left, share) {
    const block = trail.at(-1), scale = share / amount(block, metric);
    const parts = trail.length - zoom.length + 1 < MAX_LEVELS ? partsOf(block, metric) : [];
    const { wide = [], thin } = Object.groupBy(parts, (part) => (amount(part, metric) * scale < thinnest ? "thin" : "wide"));
    add(trail, left, share, !wide.length);
    if (wide.length && thin) wide.push(thin.length > 1 ? bundle(`${thin.length} small layers`, thin, metric) : thin[0]);
    for (const part of wide) {
      place([...trail, part], left, amount(part, metric) * scale);
      left += amount(part, metric) * scale;
    }
  }

  if (total) place(zoom, 0, 1);
  holder.style.height = levels * BLOCK_HEIGHT + "px";
  replacePicture(holder, blocks, current);
  press($("#metrics"), metric);
  drawPath($("#icicle .path"), zoom.map((block, index) =>
    [index ? block.label : tree.roots.length > 1 ? "All kernels" : "Whole model", () => open(zoom.slice(0, index + 1))]));
  $("#icicle .legend").replaceWith(legend(colours));
}
