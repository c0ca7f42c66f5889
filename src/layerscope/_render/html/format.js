// Formats figures as the terminal does, and defines the page's measures and colours.

function scaled(value, units, gap = " ") {
  let number = Number(value), step = 0;
  while (Math.abs(number) >= 999.5 && step < units.length - 1) { number /= 1000; step += 1; }
  const whole = Math.abs(number) >= 99.95 || (step === 0 && Number.isInteger(number));
  return number.toFixed(whole ? 0 : Math.abs(number) >= 9.995 ? 1 : 2) + gap + units[step];
}

const show = {
  exact: (value) => BigInt(value).toLocaleString("en-US"),
  count: (value) => scaled(value, ["", "K", "M", "G", "T", "P"], ""),
  size: (value) => scaled(value, ["B", "kB", "MB", "GB", "TB", "PB"]),
  duration: (value) => scaled(value, ["µs", "ms", "s"]),
  rate: (value) => scaled(value, [""], ""),
  percent: (share) => (share > 0 && share < 0.0005 ? "<0.1%" : (share * 100).toFixed(1) + "%"),
  error: (share) => (share && share < 1e-4 ? share.toExponential(0) : `${+(share * 100).toPrecision(3)}%`),
};

/** The measures that add up over layers. */
const METRICS = {
  time: { title: "Time", show: show.duration },
  predicted: { title: "Predicted time", show: show.duration },
  cycles: { title: "Cycles", show: show.count },
  macs: { title: "MACs", show: show.count },
  params: { title: "Parameters", show: show.count },
  memory: { title: "Bytes written", show: show.size },
};

/** A kind of operator has the same colour in every picture of every report. */
const KIND_COLOURS = [
  ["convolution", ["convolution"]],
  ["matrix multiplication", ["matmul", "attention", "recurrent"]],
  ["activation", ["activation", "softmax"]],
  ["normalisation", ["normalization"]],
  ["pooling, resizing", ["pooling", "reduction", "resize"]],
  ["element-wise, other", ["elementwise", "fourier", "unknown"]],
  ["moving data", ["copy", "view", "gather", "quantize"]],
];

function kindColour(kind) {
  const index = KIND_COLOURS.findIndex(([, kinds]) => kinds.includes(kind));
  return index < 0 ? ["block of layers", "var(--group)"] : [KIND_COLOURS[index][0], `var(--c${index})`];
}

/** Returns [name, colour]. The names in `order` keep their colours, whichever of them are shown. */
function listedColour(name, order) {
  return [name, order.includes(name) ? `var(--c${order.indexOf(name) % 7})` : "var(--group)"];
}

const amount = (row, metric) => Number(row[metric] || 0);
const sum = (rows, metric) => rows.reduce((total, row) => total + amount(row, metric), 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
