// Draws the charts that charts.py describes. Each type is a function of (holder, width, chart).

const CHART_HEIGHT = 300;

function drawMemory(holder, width, { data: points }) {
  const peak = points.reduce((best, point) => (point[1] > best[1] ? point : best));
  const end = points.at(-1)[0] + 1, across = linearScale(0, end);
  across.marks = across.marks.filter(Number.isInteger);
  const { root, x, y, label, shareAt } = plot(holder, width, CHART_HEIGHT,
    { scale: across, show: show.count, title: "Operator, in running order" },
    { scale: linearScale(0, peak[1] * 1.12), show: show.size, title: "Bytes" });
  const steps = points.map(([index, live]) => `H${x(index)}V${y(live)}`).join("");
  root.append(svg("path", { d: `M${x(0)} ${y(0)}${steps}H${x(end)}V${y(0)}Z`, class: "area" }));
  label(x(peak[0]), y(peak[1]) - 6, peak[0] < end / 2 ? "start" : "end", `${show.size(peak[1])} at ${peak[2]}`, "strong");
  withTip(root, (event) => {
    const [, live, name] = points.findLast(([index]) => index <= shareAt(event) * end) ?? points[0];
    return `${name}\n${show.size(live)}`;
  });
}

function drawRoofline(holder, width, { data: { flops, bytes, points } }) {
  const ridge = flops && bytes ? [flops / bytes] : [];
  const across = logScale([...points.map((point) => point.intensity), ...ridge]);
  const roof = (intensity) => Math.min(flops || Infinity, bytes ? bytes * intensity : Infinity);
  const rates = [...points.map((point) => point.rate), roof(across.low), roof(across.high)];
  const { root, x, y } = plot(holder, width, CHART_HEIGHT,
    { scale: across, show: show.count, title: "FLOPs for each byte moved" },
    { scale: logScale(rates), show: show.count, title: "FLOP/s" });
  const corners = [across.low, ...ridge, across.high].map((at) => `${x(at)},${y(roof(at))}`);
  root.append(svg("polyline", { points: corners.join(" "), class: "line" }));
  for (const { name, kind, intensity, rate, time } of points) {
    const r = 2.5 + 8 * Math.sqrt(time / points[0].time);
    const dot = svg("circle", { cx: x(intensity), cy: y(rate), r, fill: kindColour(kind)[1] });
    root.append(withTip(dot, `${name}\n${show.duration(time)}, ${show.count(rate)}FLOP/s`));
  }
  holder.append(legend(points.map((point) => kindColour(point.kind))));
}

function drawDistributions(holder, width, { data: runs }) {
  const rowHeight = Math.max(58, 200 / runs.length);
  const bins = Math.min(90, Math.max(20, largest(runs.map((run) => run.samples.length)) >> 1) * runs.length);
  const low = smallest(runs.map((run) => smallest(run.samples)));
  const slowest = largest(runs.map((run) => largest(run.samples)));
  const high = Math.min(slowest, largest(runs.map((run) => run.p90)) * 1.5);
  const pad = (high - low) * 0.04 || low * 0.01;
  const scale = high > 8 * low && low > 0 ? logScale([low, high]) : linearScale(low - pad, high + pad, 4);
  const title = high < slowest ? `Latency (the last bar has runs up to ${show.duration(slowest)})` : "Latency";
  const { root, x, label, left, right, top } = plot(holder, width, runs.length * rowHeight + 40, { scale, show: show.duration, title });
  const barWidth = (right - left) / bins;
  runs.forEach((run, index) => {
    const base = top + (index + 1) * rowHeight, counts = new Array(bins).fill(0);
    for (const time of run.samples) counts[Math.min(bins - 1, Math.floor(scale.share(Math.min(time, high)) * bins))] += 1;
    const unit = (rowHeight - 24) / largest(counts);
    counts.forEach((count, bin) => {
      const height = Math.max(count * unit, 1.5);
      if (count) root.append(svg("rect", { x: left + bin * barWidth, y: base - height, width: barWidth, height, class: "bin" }));
    });
    for (const [time, style] of [[run.median, "line"], [run.p90, "line dashed"]]) {
      root.append(svg("line", { x1: x(time), x2: x(time), y1: base - rowHeight + 22, y2: base, class: style }));
    }
    label(left, base - rowHeight + 15, "start", `${show.duration(run.median)} · ${run.name}`, "strong");
  });
}

/** Counts and times get a logarithmic axis when they span a wide range. */
function scatterAxis({ title, unit }, values) {
  const low = smallest(values), high = largest(values), pad = (high - low) * 0.12 || Math.abs(high) * 0.05 || 0.05;
  const isLog = unit !== "percent" && low > 0 && high > 8 * low;
  const top = unit === "percent" ? Math.min(high + pad, 1 + pad / 3) : high + pad;
  const scale = isLog ? logScale(values) : linearScale(low < 0 ? low - pad : Math.max(0, low - pad), top);
  if (unit === "percent") scale.marks = scale.marks.filter((mark) => mark < 1.0001);
  return { scale, show: show[unit], title: isLog ? `${title} (logarithmic)` : title };
}

function drawScatter(holder, width, { data: { x: across, y: up, points, line } }) {
  const xs = points.map((point) => point.x), ys = points.flatMap((point) => [point.y, ...(point.interval ?? [])]);
  const [xAxis, yAxis] = [[across, xs], [up, ys]].map(([axis, values]) =>
    scatterAxis(axis, line === "diagonal" ? [...xs, ...ys] : values));
  const frame = plot(holder, width, points.length > 12 ? 460 : CHART_HEIGHT + 20, xAxis, yAxis), { root, x, y } = frame;
  const series = [...new Set(points.map((point) => point.series))];
  const colour = (point) => (series.length > 1 ? listedColour(point.series, series) : [point.series, "var(--c0)"]);
  const lines = {
    diagonal: [[xAxis.scale.low, xAxis.scale.high].map((end) => ({ x: end, y: end }))],
    best: Map.groupBy(points.filter((point) => point.best), (point) => point.series).values(),
    series: Map.groupBy(points, (point) => point.series).values(),
  }[line] ?? [];
  for (const joined of lines) {
    const corners = joined.toSorted((a, b) => a.x - b.x).map((point) => `${x(point.x)},${y(point.y)}`);
    root.append(svg("polyline", { points: corners.join(" "), class: "line dashed" }));
  }
  const dots = points.map((point) => ({ ...point, cx: x(point.x), cy: y(point.y) }));
  for (const dot of dots) {
    const { cx, cy, interval, best } = dot;
    if (interval) root.append(svg("line", { x1: cx, x2: cx, y1: y(interval[0]), y2: y(interval[1]), class: "interval" }));
    root.append(withTip(svg("circle", { cx, cy, r: 5.5, fill: colour(dot)[1], class: best ? "best" : "" }),
      `${dot.name || dot.series}\n${across.title}: ${xAxis.show(dot.x)}\n${up.title}: ${yAxis.show(dot.y)}`));
  }
  const numbered = labelDots(frame, dots.filter((dot) => dot.name && dot.labelled).sort((a, b) => b.best - a.best));
  holder.append(legend(points.map(colour), ...numbered.map((text) => html("span", {}, [text]))));
}

function drawErrors(holder, width, { data: layers }) {
  const FLOOR = 1e-7, floored = (error) => Math.max(error ?? 0, FLOOR), across = linearScale(0.5, layers.length + 0.5);
  across.marks = across.marks.filter(Number.isInteger);
  const errors = layers.flatMap(([, own, accumulated]) => [floored(own), floored(accumulated)]);
  const { root, x, y, label, shareAt, left, right, bottom } = plot(holder, width, CHART_HEIGHT,
    { scale: across, show: show.count, title: "Layer, in running order" },
    { scale: logScale([...errors, 4 * largest(errors)]), show: show.error, title: "Output error (logarithmic)" });
  const barWidth = Math.max(1, Math.min(14, (0.7 * (right - left)) / layers.length));
  layers.forEach(([, own], index) => own && root.append(
    svg("rect", { x: x(index + 1) - barWidth / 2, y: y(floored(own)), width: barWidth, height: bottom - y(floored(own)), fill: "var(--hot)" })));
  const corners = layers.flatMap(([, , error], index) => (error === null ? [] : `${x(index + 1)},${y(floored(error))}`));
  root.append(svg("polyline", { points: corners.join(" "), class: "line" }));
  const worst = layers.reduce((best, [, own], index) => (own > layers[best][1] ? index : best), 0), [name, most] = layers[worst];
  if (most > FLOOR) label(x(worst + 1), y(largest(errors)) - 6, worst < layers.length / 2 ? "start" : "end", name, "strong");
  const layerAt = (event) => layers[Math.max(0, Math.min(layers.length - 1, Math.floor(shareAt(event) * layers.length)))];
  withTip(root, (event) => {
    const [path, ...figures] = layerAt(event), [own, accumulated] = figures.map((error) => (error === null ? "NaN" : show.error(error)));
    return `${path}\nOwn error: ${own}\nAccumulated error: ${accumulated}`;
  }).addEventListener("click", (event) => chooseLayer(layerAt(event)[0]));
  holder.append(legend([["own error: the layer gets the right input", "var(--hot)"]],
    html("span", {}, [html("i", { class: "stroke" }), "accumulated error"])));
}

const CHARTS = {
  memory: drawMemory, roofline: drawRoofline, distributions: drawDistributions, scatter: drawScatter, errors: drawErrors,
};
