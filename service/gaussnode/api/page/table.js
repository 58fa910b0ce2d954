// A table is a list of columns. Names are users' text, so they are never the keys of an object.

import { present, range } from "./numbers.js";

const ISO_TIME = /^(\d{4}-\d\d(?:-\d\d)?)(?:[ T](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|[+-]\d\d:\d\d)?)?$/;

// A time with no zone is taken as UTC, and drawn so, which shows it as it was written.
function seconds(text) {
  const [, day, time = "00:00", zone = "Z"] = ISO_TIME.exec(text) ?? [];
  return day ? Date.parse(`${day}T${time}${zone}`) / 1000 : NaN;
}

// `cells` are sent, and `values` are drawn. `jq` makes the same cells from the answer of /v1/table.
export class Column {
  constructor(name, cells, jq = `.columns[${JSON.stringify(name)}]`) {
    Object.assign(this, { name, cells, jq, kind: "number" });
    const first = cells.find((cell) => cell !== null);
    const isTime = typeof first === "string" && ISO_TIME.test(first);
    this.values = cells.map((cell) => (cell === null ? null : isTime ? seconds(cell) : Number(cell)));
    if (first === undefined) this.kind = "empty";
    else if (typeof first === "string") this.kind = isTime && !this.values.includes(NaN) ? "time" : "text";
  }

  get distinct() {
    return new Set(present(this.cells)).size;
  }
}

export class Table {
  // `file` is the name of the file that it was read from, if there was one.
  constructor(columns, file) {
    Object.assign(this, { columns, file, length: columns[0]?.cells.length ?? 0 });
    const numbers = range(this.length).map((row) => row + 1);
    this.rowNumber = new Column(this.unusedName("row"), numbers, `[range(1; ${this.length + 1})]`);
  }

  ofKind(...kinds) {
    return this.columns.filter(({ kind }) => kinds.includes(kind));
  }

  // A name that a column has, in any case, gets a number after it, as it does on the command line.
  unusedName(name, number = 1) {
    const spelling = number > 1 ? `${name}_${number}` : name;
    const isTaken = this.columns.some((column) => column.name.trim().toLowerCase() === spelling);
    return isTaken ? this.unusedName(name, number + 1) : spelling;
  }
}

// From the answer of /v1/table. An object puts keys such as "2024" first, so the order comes from the text.
export function parseTable(json, file) {
  const { columns } = JSON.parse(json);
  const names = new Set();
  for (const [, key, colon] of json.slice(json.indexOf(":")).matchAll(/("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?/g)) {
    if (colon && Object.hasOwn(columns, JSON.parse(key))) names.add(JSON.parse(key));
  }
  return new Table(
    [...names].map((name) => new Column(name, columns[name])),
    file,
  );
}

// A spreadsheet runs text that starts with one of these signs, and may start a new cell at a semicolon or a tab.
const FORMULA = /(^|[;\t\r\n])(?=[\s"]{0,99}[=+\-@＝＋－＠])/g;

function csvCell(cell) {
  if (typeof cell !== "string") return cell ?? "";
  const text = cell.replace(FORMULA, "$1'");
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export function csvOf(columns) {
  const header = columns.map(({ name }) => csvCell(name));
  const rows = columns[0].cells.map((_, row) => columns.map(({ cells }) => csvCell(cells[row])).join());
  // Without the byte order mark, Excel does not read it as UTF-8.
  return `\ufeff${header.join()}\r\n${rows.join("\r\n")}\r\n`;
}
