// Finds a request by its id, or among the slowest, and draws where its time went.

import { badge, bar, html, patch, toneOf } from "./dom.js";
import { clock, duration, whole } from "./format.js";
import { ask, link } from "./routes.js";

export class Requests {
  #key;
  #id = null;
  #ended = false;
  #input = html("input", {
    type: "search",
    placeholder: "An answer's x-request-id",
    "aria-label": "Request id",
    spellcheck: "false",
  });
  #result = html("div.result");

  constructor(key) {
    this.#key = key;
    const form = html("form", { role: "search" }, this.#input, html("button", {}, "Trace"));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      location.hash = link(key, this.#input.value.trim());
    });
    this.node = html(
      "section.panel.requests",
      {},
      html("header", {}, html("h2", {}, "Requests"), form),
      this.#result,
    );
  }

  open(id) {
    [this.#id, this.#ended] = [id, false];
    this.#input.value = id ?? "";
  }

  async refresh() {
    const id = this.#id;
    if (this.#ended) return;
    const answer = await ask("requests", { ...this.#key, ...(id && { id }) });
    if (!answer || id !== this.#id) return;
    const [first] = answer.requests;
    if (!id) {
      patch(this.#result, slowest(answer.requests, this.#key));
      return;
    }
    const opening = this.#result.querySelector(".timeline")?.dataset.request !== id;
    this.#ended = first?.code != null;
    patch(
      this.#result,
      first ? timeline(first) : missing(id, answer.silent),
      html("a.small", { href: link(this.#key) }, "Back to the slowest requests"),
    );
    if (first && opening) this.node.scrollIntoView({ block: "nearest" });
  }
}

function outcome(code) {
  const known = ["ok", "cancelled"].includes(code);
  return code == null ? badge("running") : badge(code, known ? toneOf(code) : "bad");
}

function phases(steps, seconds) {
  const share = (part) => part / (seconds || 1);
  return steps
    .filter((step) => step.phase)
    .map((step) => [
      step.phase,
      Math.min(share(step.seconds), 0.995),
      Math.max(share(step.lasted), 0.005),
    ]);
}

function slowest(requests, key) {
  if (!requests.length) return html("p.quiet", {}, "No requests yet.");
  const entry = ({ id, code, seconds, steps }) =>
    html(
      "li",
      {},
      html("a.id", { href: link(key, id) }, id),
      bar("Its phases", phases(steps, requests[0].seconds)),
      html("span.lasted", {}, duration(seconds)),
      html("span", {}, outcome(code)),
    );
  const names = ["queue", "prefill", "handoff", "decode"];
  return [
    html(
      "div.legend",
      {},
      html("span", {}, "Slowest recent"),
      names.map((name) => html(`span.key.${name}`, {}, name)),
    ),
    html("ol.slowest", {}, requests.map(entry)),
  ];
}

function missing(id, silent) {
  const why = silent
    ? "A coordinator did not answer."
    : "Coordinators keep only their most recent requests.";
  return html("p.missing", {}, "No request ", html("code", {}, id), ` was found. ${why}`);
}

function timeline({ id, code, startedAt, seconds, promptTokens, completionTokens, steps }) {
  const several = steps.some((step) => step.choice > 0);
  const entry = (step) =>
    html(
      "li",
      { title: step.meaning },
      html("strong", {}, step.event.replace("_", " "), several && ` [${step.choice}]`),
      html("span.quiet", {}, [step.worker, step.detail].filter(Boolean).join(": ") || step.meaning),
      step.phase ? bar(step.meaning, phases([step], seconds)) : html("span"),
      html("span.lasted", {}, step.phase && duration(step.lasted)),
    );
  return html(
    "div.timeline",
    { "data-request": id },
    html("div.line", {}, html("span.id", {}, id), outcome(code)),
    html(
      "p.quiet",
      {},
      `${duration(seconds)} from ${clock(startedAt)} · ${whole(promptTokens)} tokens in, ${whole(completionTokens)} out`,
    ),
    steps.length
      ? html("ol", {}, steps.map(entry))
      : html("p", {}, "It was answered before it reached the queue."),
  );
}
