// Draws the axes of the SVG charts, and places labels.

function linearScale(low, high, ticks = 5) {
  const rough = (high - low || 1) / ticks, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const first = Math.ceil(low / step);
  const marks = Array.from({ length: ticks + 1 }, (_, index) => (first + index) * step).filter((mark) => mark <= high);
  return { low, high, marks, share: (value) => (value - low) / (high - low || 1) };
}

function logScale(values) {
  const low = smallest(values) / 1.5, high = largest(values) * 1.5;
  const decades = Math.log10(high / low), marks = [];
  const steps = decades > 2.5 ? [1] : decades > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  for (let power = Math.floor(Math.log10(low)); Number.isFinite(power) && 10 ** power <= high; power += 1) {
    marks.push(...steps.map((step) => step * 10 ** power).filter((mark) => mark >= low && mark <= high));
  }
  return { low, high, marks, share: (value) => Math.log10(value / low) / decades };
}

/** Draws axes into `holder`. An axis is {scale, show, title}, and `yAxis` may be left out. */
function plot(holder, width, height, xAxis, yAxis) {
  const left = yAxis ? 54 : 24, right = Math.max(width, 200) - 24, top = yAxis ? 26 : 4, bottom = height - 36;
  const x = (value) => left + xAxis.scale.share(value) * (right - left);
  const y = (value) => bottom - yAxis.scale.share(value) * (bottom - top);
  const name = yAxis ? `${yAxis.title} against ${xAxis.title}` : xAxis.title;
  const root = svg("svg", { width: right + 24, height, role: "img", "aria-label": name });
  const label = (at, level, anchor, text, style = "") =>
    root.append(svg("text", { x: at, y: level, "text-anchor": anchor, class: style }, [text]));
  let labelled = -Infinity;
  for (const mark of xAxis.scale.marks) {
    root.append(svg("line", { x1: x(mark), x2: x(mark), y1: top, y2: bottom, class: "rule" }));
    if (x(mark) - labelled > 46) label((labelled = x(mark)), bottom + 15, "middle", xAxis.show(mark));
  }
  for (const mark of yAxis?.scale.marks ?? []) {
    root.append(svg("line", { x1: left, x2: right, y1: y(mark), y2: y(mark), class: "rule" }));
    label(left - 6, y(mark) + 4, "end", yAxis.show(mark));
  }
  label((left + right) / 2, height - 3, "middle", xAxis.title);
  if (yAxis) label(0, 11, "start", yAxis.title);
  holder.replaceChildren(root);
  const shareAt = (event) => (event.clientX - root.getBoundingClientRect().left - left) / (right - left);
  return { root, x, y, label, shareAt, left, right, top, bottom };
}

/** Labels each dot. One whose name finds no free place gets a number; those names are returned. */
function labelDots(frame, dots) {
  const taken = dots.map(({ cx, cy }) => [cx - 6, cy - 6, cx + 6, cy + 6]), numbered = [];
  const isFree = ([x0, y0, x1, y1]) => x0 > frame.left && x1 < frame.right + 22 && y0 > 12 && y1 < frame.bottom &&
    taken.every((box) => x1 < box[0] || x0 > box[2] || y1 < box[1] || y0 > box[3]);
  const boxes = ({ cx, cy }, text) => {
    const width = text.length * 6.4;
    return [[9, -6], [-9 - width, -6], [-width / 2, -21], [-width / 2, 9], [5, -19], [5, 7], [-5 - width, -19], [-5 - width, 7]]
      .map(([dx, dy]) => [cx + dx, cy + dy, cx + dx + width, cy + dy + 12]);
  };
  for (const dot of dots) {
    let text = dot.name, box = boxes(dot, text).find(isFree);
    if (!box) {
      text = String(numbered.push(`${numbered.length + 1}: ${dot.name}`));
      box = boxes(dot, text).find(isFree) ?? boxes(dot, text)[0];
    }
    taken.push(box);
    const isLeft = box[2] < dot.cx;
    frame.label(isLeft ? box[2] : box[0], box[3] - 2, isLeft ? "end" : "start", text, "strong");
  }
  return numbered;
}
