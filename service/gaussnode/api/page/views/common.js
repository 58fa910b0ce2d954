// What the views share. A view has:
//   about                      what the plot shows
//   fields(table)              what the user chooses, with defaults: see choices.js
//   run(table, choice, call)   makes the calls, and returns the fit, the answers for each row, a summary and what to draw

import { countOf, extent } from "../numbers.js";

// Not a failure: the user has more to do first.
export class Prompt extends Error {}

export function requireColumns(table, columns) {
  if (!table.ofKind("number").length && table.length) throw new Prompt("This table has no column of numbers.");
  if (!columns.length) throw new Prompt("Tick at least one column.");
}

// Counts the rows that have a value in any of the columns.
export function requireRows(columns, least) {
  const count = countOf(columns[0].cells.map((_, row) => columns.some(({ cells }) => cells[row] !== null)));
  if (count < least) throw new Prompt(`This model needs at least ${least} rows, and has ${count}.`);
}

// The columns of numbers, but for one that only counts the rows.
export function measurements(table) {
  const numbers = table.ofKind("number");
  const found = numbers.filter(({ values }) => values.some((value, row) => value !== values[0] + row));
  return found.length ? found : numbers;
}

// A table often ends with what it is about, or else with flags of 0 and 1.
export const likelyResponse = (table) =>
  measurements(table).findLast(({ distinct }) => distinct > 2) ?? measurements(table).at(-1);

// An axis whose limits hold a band as well as its own values.
export function withRoomFor(axis, lower, upper) {
  const [least, most] = extent(axis.values);
  return { ...axis, limits: [Math.min(least, extent(lower)[0]), Math.max(most, extent(upper)[1])] };
}

export const axesOf = (table) => [...table.ofKind("time"), table.rowNumber, ...table.ofKind("number")];
