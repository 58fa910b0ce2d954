// Calls to the service, and the rule that one piece of work runs at a time.

import { address } from "./requests.js";

const GRACE_MS = 500;

// `code` is the problem's, or "unanswered".
export class Refusal extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

// Returns the text of the answer.
export async function post(route, body, type, key, signal) {
  if (/[^ -~]/.test(key)) throw new Refusal("That key has a stray character. Enter it again.", "unauthorized");
  const headers = { "Content-Type": type, ...(key && { Authorization: `Bearer ${key}` }) };
  const unanswered = () => {
    throw new Refusal("The service did not answer. Check that it is running.", "unanswered");
  };
  const response = await fetch(address(route), { method: "POST", headers, body, signal }).catch(unanswered);
  if (response.ok) return response.text().catch(unanswered);
  if (response.status === 401) {
    throw new Refusal(key ? "The service does not know that key." : "This service needs an API key.", "unauthorized");
  }
  // What is no problem document came from a proxy.
  const { detail, code } = await response.json().catch(() => ({}));
  throw new Refusal(detail ?? `The answer was HTTP ${response.status}.`, code ?? "unanswered");
}

// A drag asks for many fits, and only the newest matters. The one under way gets a moment to finish, so that the
// plot follows the drag, and is then cancelled, so that a slow or lost request holds nothing up.
export class Newest {
  #waiting = null;
  #running = null;

  constructor(onBusy) {
    this.onBusy = onBusy;
  }

  async run(work) {
    this.#waiting = work;
    const running = this.#running;
    if (running) return void setTimeout(() => running.abort(), GRACE_MS);
    this.onBusy(true);
    while (this.#waiting) {
      const next = this.#waiting;
      [this.#waiting, this.#running] = [null, new AbortController()];
      await next(this.#running.signal).catch(reportError);
    }
    this.#running = null;
    this.onBusy(false);
  }
}
