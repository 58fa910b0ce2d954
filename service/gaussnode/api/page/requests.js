// A request's fields are written twice from one description: as JSON to send, and as shell commands to copy.
// A field is a column, a list of columns (a table), or any JSON value. `model` is that of the fit.

import { Column } from "./table.js";

export const address = (route) => new URL(`v1/${route}`, document.baseURI).href;

function written(value, cellsOf) {
  if (value instanceof Column) return cellsOf(value);
  if (!(Array.isArray(value) && value[0] instanceof Column)) return JSON.stringify(value);
  return `{${value.map((column) => `${JSON.stringify(column.name)}: ${cellsOf(column)}`).join(", ")}}`;
}

export function jsonOf(fields) {
  const cellsOf = ({ cells }) => JSON.stringify(cells);
  return `{${Object.entries(fields)
    .map(([name, value]) => `"${name}": ${written(value, cellsOf)}`)
    .join(", ")}}`;
}

function jqOf(fields) {
  const field = ([name, value]) => (name === "model" ? name : `${name}: ${written(value, ({ jq }) => jq)}`);
  return `{${Object.entries(fields).map(field).join(", ")}}`;
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Answers are kept in variables, so that no file of the user's is overwritten. The last one is printed.
export function commandsOf(table, calls, needsKey) {
  const key = needsKey ? ' -H "Authorization: Bearer ${GAUSSNODE_API_KEY:?export your API key under this name}"' : "";
  const curl = (route, type) => `curl -fsS ${quoted(address(route))} -H 'Content-Type: ${type}'${key} --data-binary @-`;
  const read = table.file
    ? `$(${curl("table", "text/csv")} < ${quoted(table.file)})`
    : quoted(jsonOf({ columns: table.columns }));
  const posts = calls.map(({ route, fields }, index) => {
    const [inputs, jq] = index
      ? ['"$table" "$fit"', `-cs ${quoted(`add | ${jqOf(fields)}`)}`]
      : ['"$table"', `-c ${quoted(jqOf(fields))}`];
    const post = `printf %s ${inputs} |\n  jq ${jq} |\n  ${curl(route, "application/json")}`;
    return index < calls.length - 1 ? `fit=$(${post})` : post;
  });
  return [`table=${read}`, ...posts];
}
