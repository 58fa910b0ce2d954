import { countOf, plural, range } from "../numbers.js";
import { axesOf, measurements, requireColumns, requireRows } from "./common.js";

const FEWEST_ROWS = 5;
// The distance within which 95% of a two-dimensional Gaussian lies.
const RADIUS = Math.sqrt(-2 * Math.log(0.05));

// Of a Gaussian's coordinates i and j.
function ellipse(mean, covariance, i, j) {
  const a = Math.sqrt(covariance[i][i]);
  const b = covariance[i][j] / a;
  const c = Math.sqrt(Math.max(covariance[j][j] - b * b, 0));
  const circle = range(72).map((step) => [Math.cos, Math.sin].map((wave) => RADIUS * wave((step * Math.PI) / 36)));
  return { x: circle.map(([u]) => mean[i] + a * u), y: circle.map(([u, v]) => mean[j] + b * u + c * v) };
}

export const mixture = {
  about:
    "Finds its own number of clusters. Each ellipse holds 95% of one, and red rings mark rows that belong to none.",

  fields(table) {
    const [first, second] = measurements(table);
    return {
      columns: { label: "Columns to cluster", options: table.ofKind("number"), value: measurements(table) },
      components: { label: "Most clusters", value: 8, min: 1, max: 50 },
      across: { label: "Plot across", options: axesOf(table), value: second && first },
      up: { label: "Plot up", options: table.ofKind("number"), value: second ?? first },
    };
  },

  async run(table, { columns, components, across, up }, call) {
    requireColumns(table, columns);
    requireRows(columns, FEWEST_ROWS);
    const fit = await call("mixture/fit", { x: columns, components });
    const outputs = ["component", "log_density", "log_tail_probability"];
    const scores = await call("mixture/score", { model: fit.model, x: columns, outputs });
    const { mean, covariance } = fit.model.gaussians;
    const [i, j] = [columns.indexOf(across), columns.indexOf(up)];
    return {
      fit,
      answers: { ...scores, outlier: fit.outlier },
      across,
      up,
      groups: scores.component,
      shapes:
        i < 0 || j < 0
          ? []
          : mean.map((_, group) => ({ kind: "outline", group, ...ellipse(mean[group], covariance[group], i, j) })),
      summary: `${plural(mean.length, "cluster")} and ${plural(countOf(fit.outlier), "outlier")} in ${plural(table.length, "row")}.`,
    };
  },
};
