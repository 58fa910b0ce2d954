// Ties the controls to the views, and calls the service.

import { Plot, inside, line } from "./plot.js";
import { views } from "./views.js";

const element = (id) => document.getElementById(id);
const tabs = [...document.querySelectorAll("[role=tab]")];
const saved = Object.fromEntries(tabs.map((tab) => [tab.id, { seed: 1, amount: 0.6, points: null }]));
const plot = new Plot(element("plot"), refit);
let current;
let running = false;
let stale = false;

// Seeded, so that moving the slider reshapes the same draws.
function normals(seed) {
  let state = (48271 * (seed + 12345)) % 2147483647;
  const uniform = () => (state = (48271 * state) % 2147483647) / 2147483647;
  return () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform());
}

const address = (route) => new URL(`v1/${route}`, document.baseURI);

async function post(route, body) {
  const key = element("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(address(route), { method: "POST", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The service did not answer. Check that it is running, and that the key has no stray characters.");
  });
  if (response.ok) return response.json();
  if (response.status === 401) {
    element("key-form").hidden = false;
    throw new Error(key ? "The service does not know that key." : "This service needs an API key. Enter one above.");
  }
  const problem = await response.json().catch(() => ({ code: response.status, detail: response.statusText }));
  throw new Error(`${problem.detail} (${[problem.code, problem.pointer].filter(Boolean).join(" at ")})`);
}

function showCurl(route, body) {
  const quoted = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;
  const key = element("key-form").hidden ? "" : ' -H "Authorization: Bearer $GAUSSNODE_KEY"';
  element("curl").textContent =
    `curl ${quoted(address(route))} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(body))}`;
}

function showTrace(fit) {
  const costs = fit?.cost_trace ?? [];
  const fall = costs[0] - costs.at(-1) || 1;
  const points = costs.map((cost, i) => [2 + (96 * i) / (costs.length - 1 || 1), 22 - (20 * (cost - costs.at(-1))) / fall]);
  element("trace").setAttribute("viewBox", "0 0 100 24");
  element("trace").replaceChildren(line(points));
  element("trace-text").textContent = fit
    ? `From ${costs[0].toFixed(1)} to ${fit.cost.toFixed(1)} nats in ${fit.iterations} sweeps${fit.converged ? "" : ", not converged"}.`
    : "No fit.";
}

function show({ fit, shapes = [], summary = "", error = "" }) {
  plot.showFit(shapes);
  showTrace(fit);
  element("summary").textContent = summary;
  element("error").textContent = error;
  element("error").hidden = !error;
}

// One fit at a time: a drag asks for many, and only the newest points matter.
async function refit() {
  stale = true;
  if (running) return;
  running = true;
  element("view").ariaBusy = "true";
  while (stale) {
    stale = false;
    const [name, points] = [current, structuredClone(plot.points)];
    const [route, body] = views[name].request(points);
    const outcome = await post(route, body)
      .then(async (fit) => ({ fit, ...(await views[name].draw(points, fit, post)) }))
      .catch((error) => ({ error: error.message }));
    if (name === current) {
      show(outcome);
      showCurl(route, body);
    }
  }
  running = false;
  element("view").ariaBusy = "false";
}

function usePoints(points) {
  const state = saved[current];
  state.points = points ?? views[current].data(normals(state.seed), state.amount).map(inside);
  plot.setPoints(state.points);
}

function select(chosen) {
  current = chosen.id;
  for (const tab of tabs) {
    tab.ariaSelected = String(tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
  }
  element("view").setAttribute("aria-labelledby", current);
  element("about").textContent = views[current].about;
  element("slider-name").textContent = views[current].slider;
  element("slider").value = saved[current].amount;
  show({});
  usePoints(saved[current].points);
}

for (const [index, tab] of tabs.entries()) {
  tab.addEventListener("click", () => select(tab));
  tab.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const next = tabs.at((index + step) % tabs.length);
    next.focus();
    select(next);
  });
}
element("slider").addEventListener("input", ({ target }) => {
  saved[current].amount = target.valueAsNumber;
  usePoints();
});
element("again").addEventListener("click", () => {
  saved[current].seed += 1;
  usePoints();
});
element("clear").addEventListener("click", () => usePoints([]));
element("copy").addEventListener("click", () => {
  getSelection().selectAllChildren(element("curl"));
  // There is no clipboard over plain HTTP to another host. The selection is then the way to copy.
  navigator.clipboard?.writeText(element("curl").textContent);
});
element("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  refit();
});
select(tabs[0]);
