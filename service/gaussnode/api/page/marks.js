// Points, bands and lines on a canvas. What would land on the same pixel is drawn once, so a large table draws quickly.

import { clamp, range } from "./numbers.js";

const GROUP_COLOURS = 8;
const groupColour = (group) => `group-${group % GROUP_COLOURS}`;

// For each column of pixels, its position and the top and bottom that the values there reach. `x` is in order.
function envelope({ left, top }, x, lower, upper) {
  const columns = [];
  x.forEach((value, index) => {
    const [at, high, low] = [Math.round(left(value)), top(upper[index]), top(lower[index])];
    const last = columns.at(-1);
    if (last?.at === at) Object.assign(last, { high: Math.min(last.high, high), low: Math.max(last.low, low) });
    else columns.push({ at, high, low });
  });
  return columns;
}

function corners(pen, { kind, x, y, lower = y, upper = y }) {
  if (kind === "outline") return x.map((value, index) => [pen.left(value), pen.top(y[index])]);
  const columns = envelope(pen, x, lower, upper);
  if (kind === "line") return columns.map(({ at, high, low }) => [at, (high + low) / 2]);
  return [...columns.map(({ at, high }) => [at, high]), ...columns.map(({ at, low }) => [at, low]).reverse()];
}

// A "line" or an "outline" has x and y. A "band" has x, lower and upper.
export function drawShape(pen, shape) {
  const { context } = pen;
  const path = new Path2D();
  for (const corner of corners(pen, shape)) path.lineTo(...corner);
  context.strokeStyle = context.fillStyle = pen.colour(groupColour(shape.group ?? 0));
  context.setLineDash(shape.isDashed ? [4, 3] : []);
  context.lineJoin = "round";
  if (shape.kind !== "line") {
    path.closePath();
    context.globalAlpha = shape.isDashed || shape.kind === "outline" ? 0.06 : 0.13;
    context.fill(path);
  }
  [context.globalAlpha, context.lineWidth] = shape.kind === "line" ? [1, 2] : [0.8, 1.2];
  context.stroke(path);
}

function circles(context, points, radius, paint) {
  const taken = new Set();
  for (const { at } of points) {
    const cell = Math.round(at[0] / (radius / 2)) * 2 ** 14 + Math.round(at[1] / (radius / 2));
    if (taken.has(cell)) continue;
    taken.add(cell);
    context.beginPath();
    context.arc(...at, radius, 0, 2 * Math.PI);
    context[paint]();
  }
}

export function drawPoints({ context, colour }, points, groups, flagged) {
  const radius = clamp(4 - Math.log10(points.length) / 1.5, [1.3, 3]);
  const colourOf = ({ row }) => (flagged?.[row] ? "alarm" : groups ? groupColour(groups[row]) : "ink");
  context.setLineDash([]);
  context.globalAlpha = clamp(30 / Math.sqrt(points.length), [0.25, 0.75]);
  const byColour = Map.groupBy(points, colourOf);
  for (const name of ["ink", ...range(GROUP_COLOURS).map(groupColour), "alarm"]) {
    context.fillStyle = colour(name);
    circles(context, byColour.get(name) ?? [], radius, "fill");
  }
  Object.assign(context, { globalAlpha: 0.9, lineWidth: radius / 1.7, strokeStyle: colour("alarm") });
  circles(context, byColour.get("alarm") ?? [], 2.6 * radius, "stroke");
}
