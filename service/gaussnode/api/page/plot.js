// A plot. uPlot draws the axes and the grid, and marks.js draws on its canvas. Positions are CSS pixels from the top
// left of the area inside the axes.
//
// A scene has `across` and `up`, each with a name and a value for every row, and perhaps `limits`, a `kind` of "time"
// or `isLogarithmic`. It may have `shapes`, each row's cluster in `groups`, and whether it is `flagged`.

import { make } from "./dom.js";
import { drawMarks } from "./marks.js";
import { clamp, extent, range, rounded, sorted } from "./numbers.js";

const FONT = "12px system-ui, sans-serif";
// For ticks that are at least so many seconds apart: the label, and what it gains at a new year, month and day.
const TIME_LABELS = [
  [365 * 86400, "{YYYY}", null, null, null],
  [28 * 86400, "{MMM}", "\n{YYYY}", null, null],
  [86400, "{D} {MMM}", "\n{YYYY}", null, null],
  [60, "{HH}:{mm}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}"],
  [1, "{HH}:{mm}:{ss}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}"],
  [0.001, "{ss}.{fff}", "\n{D} {MMM} {HH}:{mm}", null, null],
].map((row) => [...row, null, null, null, 1]);
// uPlot's name for an arcsinh scale, which is logarithmic but has room for 0.
const ARCSINH = 4;
const LARGEST_LOGARITHMIC = 1e6;

function limitsOf({ values, limits, isLogarithmic }) {
  if (isLogarithmic) return [0, clamp(1.5 * sorted(values).at(-1), [10, LARGEST_LOGARITHMIC])];
  const [least, most] = limits ?? extent(values);
  // Ticks must differ by more than rounding.
  const margin = Math.max(0.03 * (most - least), 1e-12 * Math.abs(most)) || 1;
  return [least - margin, most + margin];
}

export class Plot {
  scene = null;
  #chart = null;
  #layout = "";
  #pixels = [];
  #cursor = make("div", { className: "cursor", hidden: true });

  constructor(host) {
    this.host = host;
    new ResizeObserver(() => this.show(this.scene)).observe(host);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.show(this.scene));
  }

  show(scene) {
    this.scene = scene;
    this.#cursor.hidden ||= !scene;
    this.host.ariaLabel = scene ? `Plot of ${scene.up.name} against ${scene.across.name}` : "Empty plot";
    const axes = scene && [scene.across, scene.up].map((axis) => ({ ...axis, limits: limitsOf(axis) }));
    const layout = JSON.stringify([
      axes?.map(({ name, limits }) => [name, limits]),
      this.host.clientWidth,
      this.host.clientHeight,
    ]);
    if (layout === this.#layout) return this.#chart?.redraw(false, true);
    this.#layout = layout;
    this.#chart?.destroy();
    this.#pixels = [];
    this.#chart = axes && this.#newChart(...axes);
    this.#chart?.over.append(this.#cursor);
  }

  get size() {
    const { width, height } = this.#chart.over.getBoundingClientRect();
    return [width, height];
  }

  // Null outside the axes.
  positionOf({ clientX, clientY }, isClamped = false) {
    const box = this.#chart?.over.getBoundingClientRect();
    if (!box) return null;
    const at = [clientX - box.left, clientY - box.top];
    const inside = [clamp(at[0], [0, box.width]), clamp(at[1], [0, box.height])];
    return isClamped || String(inside) === String(at) ? inside : null;
  }

  valuesAt([left, top]) {
    return [this.#chart.posToVal(left, "x"), this.#chart.posToVal(top, "y")];
  }

  // The row and position of the nearest point within reach, if there is one.
  nearest([left, top], reach) {
    let found;
    for (const point of this.#pixels) {
      const squared = (point.at[0] - left) ** 2 + (point.at[1] - top) ** 2;
      if (squared < reach ** 2) [found, reach] = [point, Math.sqrt(squared)];
    }
    return found;
  }

  showCursor(at) {
    this.#cursor.hidden = !at;
    if (at) this.#cursor.style.translate = `${at[0]}px ${at[1]}px`;
  }

  #colour(name) {
    return getComputedStyle(this.host).getPropertyValue(`--${name}`);
  }

  #newChart(across, up) {
    const scale = ({ limits, kind, isLogarithmic }) => ({
      time: kind === "time",
      range: () => limits,
      ...(isLogarithmic && { distr: ARCSINH }),
    });
    const lines = { stroke: () => this.#colour("grid"), width: 1 };
    const axis = ({ name, kind, isLogarithmic }) => ({
      label: name,
      font: FONT,
      labelFont: `600 ${FONT}`,
      labelSize: 20,
      stroke: () => this.#colour("faint"),
      grid: lines,
      ticks: { ...lines, size: 4 },
      values: kind === "time" ? TIME_LABELS : (_, ticks) => ticks.map((tick) => rounded(tick, 14)),
      ...(isLogarithmic && {
        splits: () => [0, ...range(7).map((power) => 10 ** power)].filter((tick) => tick <= up.limits[1]),
        filter: (_, ticks) => ticks,
      }),
    });
    const longest = (labels) => Math.max(2, ...(labels ?? []).map(({ length }) => length));
    const options = {
      width: this.host.clientWidth,
      height: this.host.clientHeight,
      padding: [12, 20, 4, 4],
      legend: { show: false },
      cursor: { show: false },
      tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), "Etc/UTC"),
      scales: { x: scale(across), y: scale(up) },
      axes: [
        { ...axis(across), size: across.kind === "time" ? 42 : 28, space: 80 },
        { ...axis(up), size: (_, labels) => 14 + 7.5 * longest(labels) },
      ],
      series: [{}, { paths: () => null, points: { show: false } }],
      hooks: { draw: [(chart) => chart === this.#chart && this.#draw(chart)] },
    };
    return new uPlot(options, [across.limits, up.limits], this.host);
  }

  #draw(chart) {
    const { across, up } = this.scene;
    const { ctx: context, bbox: box, scales } = chart;
    const ratio = uPlot.pxRatio;
    // A value beyond the axes is drawn on their edge.
    const position = (key) => (value) => chart.valToPos(clamp(value, [scales[key].min, scales[key].max]), key);
    const pen = { context, left: position("x"), top: position("y"), colour: (name) => this.#colour(name) };
    this.#pixels = range(across.values.length)
      .filter((row) => across.values[row] !== null && up.values[row] !== null)
      .map((row) => ({ row, at: [pen.left(across.values[row]), pen.top(up.values[row])] }));
    context.save();
    context.setTransform(ratio, 0, 0, ratio, box.left, box.top);
    drawMarks(pen, this.#pixels, this.scene);
    context.restore();
  }
}
