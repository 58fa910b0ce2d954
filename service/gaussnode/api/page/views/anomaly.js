import { countOf, plural } from "../numbers.js";
import { Column } from "../table.js";
import { axesOf, measurements, requireColumns, requireRows } from "./common.js";

const FEWEST_ROWS = 10;
const SCORE = { name: "anomaly score" };
const RATES = [100, 1000, 10000, 100000].map((rows) => ({ name: `1 in ${plural(rows, "row")}`, value: 1 / rows }));

const head = (column, rows) =>
  rows < column.cells.length ? new Column(column.name, column.cells.slice(0, rows), `${column.jq}[:${rows}]`) : column;

function commonest(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1])[0][0];
}

export const anomaly = {
  about: "Learns what normal rows look like, and scores every row. Red rings mark those too strange to be chance.",

  fields: (table) => ({
    columns: { label: "Columns to watch", options: table.ofKind("number"), value: measurements(table) },
    rows: {
      label: "Learn from the first rows",
      value: table.length,
      min: Math.min(FEWEST_ROWS, table.length),
      max: table.length,
    },
    rate: { label: "False alarms", options: RATES, value: RATES[1] },
    across: { label: "Plot across", options: axesOf(table) },
    up: { label: "Plot up", options: [SCORE, ...table.ofKind("number")] },
  }),

  async run(table, { columns, rows, rate, across, up }, call) {
    requireColumns(table, columns);
    const training = columns.map((column) => head(column, rows));
    requireRows(training, FEWEST_ROWS);
    const fit = await call("anomaly/fit", { x: training });
    const scores = await call("anomaly/score", { model: fit.model, x: columns, false_alarm_rate: rate.value });
    const worst = scores.worst.map((index) => fit.model.names[index]);
    const blamed = worst.filter((_, row) => scores.outlier[row]);
    const blame =
      blamed.length && columns.length > 1 ? ` The column most often at fault is “${commonest(blamed)}”.` : "";
    return {
      fit,
      answers: { ...scores, worst },
      across,
      up: up === SCORE ? { ...SCORE, values: scores.score, isLogarithmic: true } : up,
      summary: `${countOf(scores.outlier).toLocaleString("en")} of ${plural(table.length, "row")} flagged.${blame}`,
    };
  },
};
