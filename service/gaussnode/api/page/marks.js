// Points, bands and lines on a canvas. What would land on the same pixel is drawn once, so a large table draws quickly.

import { clamp } from "./numbers.js";

// Squares are quicker to draw, and look the same when they are small.
const MOST_ROUND_POINTS = 10_000;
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
function drawShape(pen, shape) {
  const { context } = pen;
  const path = new Path2D();
  for (const corner of corners(pen, shape)) path.lineTo(...corner);
  context.strokeStyle = context.fillStyle = pen.colour(groupColour(shape.group ?? 0));
  context.setLineDash(shape.isDashed ? [4, 3] : []);
  if (shape.kind !== "line") {
    path.closePath();
    context.globalAlpha = shape.isDashed || shape.kind === "outline" ? 0.06 : 0.13;
    context.fill(path);
  }
  Object.assign(context, { globalAlpha: 0.9, lineJoin: "round", lineWidth: shape.kind === "line" ? 2 : 1.2 });
  context.stroke(path);
}

// The positions of the points, with one for each square of this side.
function thinned(points, side) {
  const squares = new Map();
  for (const { at } of points) squares.set(Math.round(at[0] / side) * 2 ** 14 + Math.round(at[1] / side), at);
  return squares.values();
}

function circle(context, at, radius) {
  context.beginPath();
  context.arc(...at, radius, 0, 2 * Math.PI);
}

// Each point has its `row`, and its position `at`. Shapes go over the points, which may be too dense to see through.
export function drawMarks(pen, points, { shapes = [], groups, flagged }) {
  const { context, colour } = pen;
  const radius = clamp(4 - Math.log10(points.length) / 1.5, [1.3, 3]);
  const byColour = Map.groupBy(points, ({ row }) =>
    flagged?.[row] ? "alarm" : groups ? groupColour(groups[row]) : "ink",
  );
  context.globalAlpha = clamp(30 / Math.sqrt(points.length), [0.25, 0.75]);
  for (const [name, members] of byColour) {
    context.fillStyle = colour(name);
    for (const at of thinned(members, 1)) {
      if (points.length > MOST_ROUND_POINTS) {
        context.fillRect(at[0] - 1, at[1] - 1, 2, 2);
      } else {
        circle(context, at, radius);
        context.fill();
      }
    }
  }
  for (const shape of shapes) drawShape(pen, shape);
  context.setLineDash([]);
  Object.assign(context, { globalAlpha: 0.9, lineWidth: Math.max(radius / 1.7, 1), strokeStyle: colour("alarm") });
  for (const at of thinned(byColour.get("alarm") ?? [], radius)) {
    circle(context, at, 2.6 * radius);
    context.stroke();
  }
}
