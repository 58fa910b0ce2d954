// Holds what the page is showing, and ties the controls to the views.

import { Choices } from "./choices.js";
import { element } from "./dom.js";
import { Example } from "./examples.js";
import { plural, rounded } from "./numbers.js";
import { Plot } from "./plot.js";
import { listen } from "./pointing.js";
import { jsonOf } from "./requests.js";
import { showResults } from "./results.js";
import { Newest, Refusal, post } from "./service.js";
import { listenForTables } from "./sources.js";
import { parseTable } from "./table.js";
import { anomaly } from "./views/anomaly.js";
import { Prompt } from "./views/common.js";
import { mixture } from "./views/mixture.js";
import { regression } from "./views/regression.js";
import { volatility } from "./views/volatility.js";

const SLOW_MS = 3000;
const SLOW = "No answer from the service yet. A large table can take a minute.";
const EXAMPLE_KEYS =
  "Click or tap to add a point, or on a point to remove it. Drag one to move it. By keyboard: arrows move the cursor, " +
  "Enter adds a point, Space picks up or drops the nearest, and Delete removes it.";
const TABLE_KEYS =
  "Point at the plot, or use the arrow keys on it, to read a row. A value far beyond the rest is drawn on the edge.";

const views = { anomaly, mixture, regression, volatility };
const tabs = [...document.querySelectorAll("[role=tab]")];
const examples = Object.fromEntries(tabs.map(({ id }) => [id, new Example(id)]));
const plot = new Plot(element("plot"));
// Each route's last call, so that a change of axes fits nothing again.
const lastCalls = new Map();
const busy = new Set();
const [reading, fitting] = ["reading", "fitting"].map((name) => new Newest((isBusy) => showBusy(name, isBusy)));
let current = tabs[0].id;
// The user's table, with each view's choices. Without it, the examples are shown.
let own = null;
let outcome = null;
let key = "";
// What to do when the user enters a key or tries again. While it is a file's reading, the notice is that file's.
let retry = refit;
let slowTimer;

const example = () => (own ? null : examples[current]);

// The notice lies over the plot, so that nothing moves when it comes and goes.
function notify(message = "", { isError = false, code = "" } = {}) {
  element("notice").hidden = !message;
  element("notice").classList.toggle("error", isError);
  element("message").textContent = message;
  element("retry").hidden = !["unanswered", "overloaded"].includes(code);
  element("key-form").hidden = code !== "unauthorized";
}

function showBusy(name, isBusy) {
  busy[isBusy ? "add" : "delete"](name);
  element("view").ariaBusy = String(busy.size > 0);
  clearTimeout(slowTimer);
  if (busy.size) slowTimer = setTimeout(() => notify(SLOW, { code: "unanswered" }), SLOW_MS);
  else if (element("message").textContent === SLOW) notify();
}

function report(error, opening) {
  if (error instanceof Prompt) return notify(`${error.message}${own ? "" : " Click or tap the plot to add a point."}`);
  notify(`${opening} ${error.message}`, { isError: true, code: error.code });
  if (!(error instanceof Refusal)) throw error;
}

function draw() {
  const marks = { shapes: outcome?.shapes, groups: outcome?.groups, flagged: outcome?.answers.outlier };
  if (own) return plot.show(outcome && { across: outcome.across, up: outcome.up, ...marks });
  // An example keeps its axes, and shows an edit before its fit arrives.
  const { columns, length } = example().table();
  const [across, up] = columns.map((column, axis) => ({ ...column, limits: example().recipe.axes[axis][1] }));
  plot.show({ across, up, ...(outcome?.table.length === length ? marks : { shapes: marks.shapes }) });
}

function show(found) {
  outcome = found;
  draw();
  showResults(outcome);
}

async function fit(signal) {
  const [name, source, calls] = [current, own, []];
  const table = own?.table ?? example().table();
  const choice = own ? own.choices[name].values : example().recipe.choice(...table.columns);
  const isWanted = () => !signal.aborted && name === current && source === own;
  async function call(route, fields) {
    const body = jsonOf(fields);
    calls.push({ route, fields });
    if (lastCalls.get(route)?.body !== body) {
      lastCalls.set(route, { body, answer: JSON.parse(await post(route, body, "application/json", key, signal)) });
    }
    return lastCalls.get(route).answer;
  }
  try {
    const found = await views[name].run(table, choice, call);
    if (!isWanted()) return;
    show({ ...found, name, table, calls, needsKey: Boolean(key) });
    if (retry === refit) notify();
  } catch (error) {
    if (!isWanted()) return;
    show(null);
    if (retry === refit) report(error, "No fit.");
  }
}

function refit() {
  retry = refit;
  fitting.run(fit);
}

function read(blob, file) {
  const again = () => read(blob, file);
  retry = again;
  reading.run(async (signal) => {
    try {
      const table = parseTable(await post("table", blob, "text/csv", key, signal), file);
      own = { table, choices: {} };
      select(current);
    } catch (error) {
      if (signal.aborted) return;
      retry = again;
      report(error, `${file ?? "The pasted text"} was not read.`);
    }
  });
}

function edited() {
  draw();
  refit();
}

function showRow(row) {
  const axes =
    row === undefined
      ? []
      : [plot.scene.across, plot.scene.up].filter(({ name }) => name !== own?.table.rowNumber.name);
  const cell = ({ name, cells, values }) => `${name} ${cells?.[row] ?? rounded(values[row], 5)}`;
  element("readout").textContent = axes.length ? `Row ${row + 1}: ${axes.map(cell).join(", ")}` : "";
}

function describe({ file, length, columns }) {
  return `${file ?? "Pasted table"}: ${plural(length, "row")}, ${plural(columns.length, "column")}`;
}

function select(name) {
  current = name;
  for (const tab of tabs) {
    tab.ariaSelected = String(tab.id === name);
    tab.tabIndex = tab.id === name ? 0 : -1;
  }
  element("view").setAttribute("aria-labelledby", name);
  element("about").textContent = views[name].about;
  element("source-name").textContent = own ? describe(own.table) : "Or drop a file anywhere on this page.";
  element("keys").textContent = own ? TABLE_KEYS : EXAMPLE_KEYS;
  element("forget").hidden = !own;
  element("example").hidden = Boolean(own);
  if (own) own.choices[name] ??= new Choices(views[name].fields(own.table), refit);
  element("choices").replaceChildren(...(own?.choices[name].controls ?? []));
  element("slider-name").textContent = examples[name].recipe.slider;
  element("slider").value = examples[name].amount;
  notify();
  showRow();
  show(null);
  refit();
}

function on(id, type, act) {
  element(id).addEventListener(type, (event) => {
    if (type === "submit") event.preventDefault();
    act(event);
  });
}

for (const [index, { id }] of tabs.entries()) {
  on(id, "click", () => select(id));
  on(id, "keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    const next = tabs.at((index + step) % tabs.length);
    next.focus();
    select(next.id);
  });
}
on("slider", "input", ({ target }) => {
  example().reshape(target.valueAsNumber);
  edited();
});
on("again", "click", () => {
  example().renew();
  edited();
});
on("clear", "click", () => {
  example().points = [];
  edited();
});
on("forget", "click", () => {
  own = null;
  lastCalls.clear();
  select(current);
  element("choose").focus();
});
on("choices", "submit", () => {});
on("retry", "click", () => retry());
on("key-form", "submit", () => {
  key = element("key").value.trim();
  retry();
});
listen(plot, { example, edited, read: showRow });
listenForTables(read);
select(current);
