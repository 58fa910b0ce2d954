import { countOf, extent, plural, present, range, rounded } from "../numbers.js";
import { Column } from "../table.js";
import { likelyResponse, measurements, requireColumns, requireRows, withRoomFor } from "./common.js";

const FEWEST_ROWS = 5;
// Text with more distinct values is likelier a label than a category, so it starts unticked.
const MOST_CATEGORIES = 20;
const [FEWEST_BUMPS, MOST_BUMPS, VALUES_PER_BUMP] = [3, 7, 10];

// A sum of smooth, overlapping bumps along a column is a curve. Too few values get none, and so a line.
function bumps(column) {
  const count = Math.min(Math.floor(column.distinct / VALUES_PER_BUMP), MOST_BUMPS);
  const [least, most] = extent(column.values);
  const width = (most - least) / (count - 1);
  return range(count < FEWEST_BUMPS ? 0 : count).map((index) => {
    const centre = least + index * width;
    const cells = column.values.map((value) =>
      value === null ? null : Math.exp(-(((value - centre) / width) ** 2) / 2),
    );
    const jq = `(${column.jq} | map(if . then (. - (${centre})) / ${width} | . * . / -2 | exp else null end))`;
    return new Column(`${column.name} bump ${index + 1}`, cells, jq);
  });
}

// Each value as the average of those near it in the list.
function smoothed(values) {
  const reach = Math.ceil(values.length / 20);
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((_, index) => {
    const [start, end] = [Math.max(index - reach, 0), Math.min(index + reach + 1, values.length)];
    return (sums[end] - sums[start]) / (end - start);
  });
}

export const regression = {
  about:
    "Predicts a column, and learns where it is noisier. The band should hold 95% of new rows. Red rings mark gross errors.",

  fields(table) {
    const categories = table
      .ofKind("text")
      .filter(({ distinct }) => distinct <= Math.min(MOST_CATEGORIES, table.length / 2));
    const inputs = [...measurements(table), ...categories];
    return {
      y: { label: "Predict", options: table.ofKind("number"), value: likelyResponse(table) },
      columns: {
        label: "From",
        options: [...table.ofKind("number", "text"), table.rowNumber],
        value: inputs.length > 1 ? inputs : [...inputs, table.rowNumber],
        except: "y",
      },
      curve: { label: "Fit a curve, if there is one input", value: true },
    };
  },

  async run(table, { y, columns, curve }, call) {
    requireColumns(table, columns);
    requireRows([y], FEWEST_ROWS);
    const only = columns.length === 1 && columns[0].kind === "number" && columns[0];
    const x = only && curve ? [only, ...bumps(only)] : columns;
    const fit = await call("regression/fit", { x, y });
    const band = await call("regression/predict", { model: fit.model, x, y });
    const { mean, lower, upper } = band;
    const across = only || { name: `predicted ${y.name}`, values: mean };
    requireRows([{ cells: across.values }], FEWEST_ROWS);
    const [least, most] = extent(across.values);
    const isDrawn = (row) => across.values[row] !== null && least <= across.values[row] && across.values[row] <= most;
    const rows = range(table.length)
      .filter(isDrawn)
      .sort((a, b) => across.values[a] - across.values[b]);
    const [positions, line] = [across.values, mean].map((values) => rows.map((row) => values[row]));
    // With several inputs, rows that have one prediction have different bands, so their average is drawn.
    const [below, above] = [lower, upper].map((edge) => {
      const offsets = rows.map((row) => edge[row] - mean[row]);
      return (only ? offsets : smoothed(offsets)).map((offset, index) => line[index] + offset);
    });
    const width = (index) => rounded(above.at(index) - below.at(index));
    const known = present(y.values).length;
    const held = countOf(y.values.map((value, row) => value !== null && lower[row] <= value && value <= upper[row]));
    return {
      fit,
      answers: { ...band, outlier: fit.outlier },
      across,
      up: withRoomFor(y, below, above),
      shapes: [
        { kind: "band", x: positions, lower: below, upper: above },
        { kind: "line", x: positions, y: line },
      ],
      summary:
        `The band holds ${Math.round((100 * held) / known)}% of ${plural(known, "row")}. ` +
        `${only ? "It" : "On average it"} is ${width(0)} wide on the left and ${width(-1)} on the right.`,
    };
  },
};
