import { countOf, extent, plural, present, range, rounded, sorted } from "../numbers.js";
import { Column } from "../table.js";
import { axesOf, likelyResponse, requireColumns, requireRows, withRoomFor } from "./common.js";

const FEWEST_ROWS = 10;
const FORECAST_SHARE = 0.1;

const differences = (values) =>
  values.map((value, i) => (i && value !== null && values[i - 1] !== null ? value - values[i - 1] : null));
const DIFFERENCES_JQ =
  "[null] + [range(1; length) as $i | if .[$i] and .[$i - 1] then .[$i] - .[$i - 1] else null end]";

// A price or a temperature moves in steps that are small beside its spread. For noise, the two are about equal.
function wanders({ values }) {
  const [levels, steps] = [sorted(values), sorted(present(differences(values)).map(Math.abs))];
  const quantile = (ordered, share) => ordered[Math.floor(share * ordered.length)];
  return quantile(steps, 0.5) < (quantile(levels, 0.75) - quantile(levels, 0.25)) / 4;
}

export const volatility = {
  about:
    "Tracks how the noise of a series comes and goes. The band is two sds either side, its dashed part is a forecast, and red rings mark glitches.",

  fields(table) {
    const y = likelyResponse(table);
    return {
      y: { label: "Series", options: table.ofKind("number"), value: y },
      across: { label: "In order of", options: axesOf(table).filter(({ cells }) => !cells.includes(null)) },
      changes: { label: "Use its changes, as for a price", value: Boolean(y) && wanders(y) },
    };
  },

  async run(table, { y, across, changes }, call) {
    requireColumns(table, y ? [y] : []);
    const rows = range(table.length).sort(
      (a, b) => (across.cells[a] > across.cells[b]) - (across.cells[a] < across.cells[b]),
    );
    const inTime = (values) => rows.map((row) => values[row]);
    const steps = [];
    rows.forEach((row, step) => (steps[row] = step));
    const byRow = (values) => rows.map((_, row) => values[steps[row]]);

    const ordered =
      across === table.rowNumber ? y.jq : `[${across.jq}, ${y.jq}] | transpose | sort_by(.[0]) | map(.[1])`;
    const series = changes
      ? new Column(`change in ${y.name}`, differences(inTime(y.values)), `(${ordered} | ${DIFFERENCES_JQ})`)
      : new Column(y.name, inTime(y.values), `(${ordered})`);
    requireRows([series], FEWEST_ROWS);
    const horizon = Math.ceil(FORECAST_SHARE * table.length);
    const fit = await call("volatility/fit", { y: series, horizon });

    const times = inTime(across.values);
    const [first, last] = extent(times);
    const ahead = range(horizon).map((step) => last + ((step + 1) * (last - first)) / (table.length - 1));
    const band = (x, sds) => ({
      kind: "band",
      x,
      lower: sds.map((sd) => fit.mean - 2 * sd),
      upper: sds.map((sd) => fit.mean + 2 * sd),
    });
    const [past, sds] = [band(times, fit.std), sorted(fit.std)];
    return {
      fit,
      answers: {
        ...(changes && { change: byRow(series.cells) }),
        std: byRow(fit.std),
        ignored: byRow(fit.ignored),
        outlier: byRow(fit.outlier),
      },
      across: { ...across, limits: [first, ahead.at(-1)] },
      up: withRoomFor({ name: series.name, values: byRow(series.values) }, past.lower, past.upper),
      shapes: [past, { ...band(ahead, fit.forecast_std), isDashed: true }],
      summary:
        `${plural(countOf(fit.outlier), "outlier")} in ${plural(table.length, "row")}. ` +
        `The sd runs from ${rounded(sds[0])} to ${rounded(sds.at(-1))}, with a persistence of ${fit.persistence.toFixed(2)}.`,
    };
  },
};
