// What follows a fit, but for the plot: the summary, the answers, the commands and the trace of the cost.

import { element, make } from "./dom.js";
import { plural, range, rounded } from "./numbers.js";
import { commandsOf } from "./requests.js";
import { csvOf } from "./table.js";

const SHOWN_ROWS = 50;
const SHOWN_COLUMNS = 40;
const SHOWN_CHARACTERS = 300;
let shown = null;

const answerColumns = ({ table, answers }) =>
  Object.entries(answers).map(([name, cells]) => ({ name: table.unusedName(name), cells, isAnswer: true }));

function answersTable(outcome) {
  const { table, answers } = outcome;
  const columns = [table.rowNumber, ...answerColumns(outcome), ...table.columns.slice(0, SHOWN_COLUMNS)];
  const rows = [true, false]
    .flatMap((flag) => range(table.length).filter((row) => answers.outlier[row] === flag))
    .slice(0, SHOWN_ROWS);
  const text = (cell, isAnswer) => (isAnswer && typeof cell === "number" ? rounded(cell, 5) : String(cell ?? ""));
  const line = (row) =>
    columns.map(({ cells, isAnswer }) =>
      make("td", { className: isAnswer ? "answer" : "" }, text(cells[row], isAnswer)),
    );
  const total = rows.length < table.length ? ` of ${table.length.toLocaleString("en")}` : "";
  return make(
    "table",
    {},
    make("caption", {}, `${rows.length}${total} rows, flagged ones first.`),
    make("thead", {}, make("tr", {}, ...columns.map(({ name }) => make("th", { scope: "col" }, name)))),
    make(
      "tbody",
      {},
      ...rows.map((row) => make("tr", { className: answers.outlier[row] ? "flagged" : "" }, ...line(row))),
    ),
  );
}

function showTrace(fit) {
  const costs = fit?.cost_trace ?? [];
  const fall = costs[0] - costs.at(-1) || 1;
  const points = costs.map((cost, i) => [
    3 + (94 * i) / (costs.length - 1 || 1),
    27 - (24 * (cost - costs.at(-1))) / fall,
  ]);
  element("trace").firstChild.setAttribute("points", points.join(" "));
  element("trace-text").textContent = fit
    ? `${fit.converged ? "Converged" : "Not converged"} at ${fit.cost.toFixed(1)} nats, after ${plural(fit.iterations, "sweep")}. Lower is better.`
    : "";
}

const commands = () => commandsOf(shown.table, shown.calls, shown.needsKey);

function showCommands() {
  const [read, ...posts] = shown ? commands() : [""];
  const abridged =
    shown?.table.file || read.length <= SHOWN_CHARACTERS
      ? read
      : `${read.slice(0, SHOWN_CHARACTERS / 4)} … (Copy takes it all)`;
  element("commands").textContent = [abridged, ...posts].join("\n");
  element("file-hint").hidden = !shown?.table.file;
  element("key-hint").hidden = !shown?.needsKey;
}

// Null shows nothing.
export function showResults(outcome) {
  shown = outcome;
  element("summary").textContent = outcome?.summary ?? "";
  element("answers").replaceChildren(outcome ? answersTable(outcome) : "");
  element("download").disabled = element("copy").disabled = !outcome;
  element("copy").textContent = "Copy";
  showCommands();
  showTrace(outcome?.fit);
}

element("download").addEventListener("click", () => {
  const href = URL.createObjectURL(
    new Blob([csvOf([...shown.table.columns, ...answerColumns(shown)])], { type: "text/csv" }),
  );
  const stem = shown.table.file?.replace(/\.[^.]*$/, "") ?? "table";
  make("a", { href, download: `${stem}-${shown.name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});

element("copy").addEventListener("click", () => {
  const write = (event) => {
    event.clipboardData.setData("text/plain", `${commands().join("\n")}\n`);
    event.preventDefault();
    element("copy").textContent = "Copied";
  };
  // Unlike navigator.clipboard, this also works over plain HTTP to another host. Safari needs a selection for it.
  getSelection().selectAllChildren(element("commands"));
  document.addEventListener("copy", write, { once: true });
  document.execCommand("copy");
  document.removeEventListener("copy", write);
  getSelection().removeAllRanges();
});
