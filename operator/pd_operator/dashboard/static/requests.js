// Lists the requests that failed and the slowest, finds one by an id, and draws where its time went.

import { badge, bar, html, patch, toneOf } from "./dom.js";
import { clock, duration, whole } from "./format.js";
import { ask, link } from "./routes.js";

const PHASES = ["queue", "prefill", "handoff", "decode"];

export class Requests {
  #key;
  #id = null;
  #shownId = null;
  #ended = false;
  #lists = { failed: [], requests: [] };
  #input = html("input", {
    type: "search",
    placeholder: "A request's id, or its trace's",
    "aria-label": "Request id",
    spellcheck: "false",
    maxlength: 256,
  });
  #result = html("div.result", { tabindex: -1, role: "region", "aria-label": "Requests found" });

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
    const [hadFocus, before] = [this.#result.contains(document.activeElement), this.#shownId];
    this.#shownId = id;
    patch(this.#result, id ? this.#one(id, answer) : this.#several(answer));
    if (id === before) return;
    if (id) this.node.scrollIntoView({ block: "nearest" });
    // The link that had the focus is gone. On the way back, it goes to the request that was open.
    const links = [...this.#result.querySelectorAll("a.id")];
    if (hadFocus) (links.find((each) => each.textContent === before) ?? this.#result).focus();
  }

  #one(id, { requests: [found], silent }) {
    this.#ended = found?.code != null;
    return [
      found ? timeline(found) : missing(id, silent),
      html("a.small", { href: link(this.#key) }, "Back to the recent requests"),
    ];
  }

  #several({ failed, requests, silent, asked }) {
    const isHeard = silent < asked;
    if (isHeard) this.#lists = { failed, requests };
    const lists = this.#lists;
    const doubt = isHeard
      ? "A coordinator does not answer, so its requests are missing here."
      : "No coordinator answers, so newer requests are missing here.";
    return [
      (silent > 0 || !isHeard) && html("p.silent", {}, doubt),
      lists.failed.length > 0 && failures(lists.failed, this.#key),
      lists.requests.length > 0
        ? slowest(lists.requests, this.#key)
        : isHeard && !silent && html("p.quiet", {}, "No requests yet."),
    ];
  }
}

function outcome(code) {
  const known = ["ok", "cancelled"].includes(code);
  return code == null ? badge("running") : badge(code, known ? toneOf(code) : "bad");
}

function phases(spans, seconds) {
  const share = (part) => part / (seconds || 1);
  return spans.map(({ phase, start, end }) => [
    phase,
    Math.min(share(start), 0.995),
    Math.max(share(end - start), 0.005),
  ]);
}

function failures(requests, key) {
  const entry = ({ id, code, startedAt, seconds }) =>
    html(
      "li",
      {},
      html("a.id", { href: link(key, id) }, id),
      html("time.quiet", {}, clock(startedAt + seconds)),
      html("span.lasted", {}, duration(seconds)),
      html("span", {}, outcome(code)),
    );
  return [html("h3", {}, "Last failed"), html("ol.failed", {}, requests.map(entry))];
}

function slowest(requests, key) {
  const entry = ({ id, code, seconds, spans }) =>
    html(
      "li",
      {},
      html("a.id", { href: link(key, id) }, id),
      bar("Its phases", phases(spans, requests[0].seconds)),
      html("span.lasted", {}, duration(seconds)),
      html("span", {}, outcome(code)),
    );
  const keys = PHASES.map((name) => html(`span.key.${name}`, {}, name));
  return [
    html("div.line", {}, html("h3", {}, "Slowest recent"), html("div.legend", {}, keys)),
    html("ol.slowest", {}, requests.map(entry)),
  ];
}

function missing(id, silent) {
  const why = silent
    ? "A coordinator did not answer."
    : "Coordinators keep only their most recent requests.";
  return html("p.missing", {}, "No request ", html("code", {}, id), ` was found. ${why}`);
}

function timeline(request) {
  const { id, code, startedAt, seconds, promptTokens, completionTokens, spans, totals } = request;
  const several = spans.some((span) => span.choice > 0);
  const total = (name) =>
    html(`span.key.${name}`, {}, name, html("b", {}, duration(totals[name])));
  const entry = (span) => {
    const ending = [span.ended_by, span.detail].filter(Boolean).join(": ");
    const name = [span.phase, span.retry && `(retry ${span.retry})`, several && `[${span.choice}]`];
    return html(
      "li",
      { "data-tone": span.error && "bad" },
      html("strong", {}, name.filter(Boolean).join(" ")),
      html("span.quiet", {}, [span.worker, ending].filter(Boolean).join(" · ")),
      bar(span.phase, phases([span], seconds)),
      html("span.lasted", {}, duration(span.end - span.start)),
    );
  };
  const known = [
    ["Caller's id", request.callerId],
    ["Trace", request.traceId],
    ["Tenant", request.tenant !== "default" && request.tenant],
  ];
  const fact = ([term, text]) => text && html("span", {}, `${term} `, html("bdi.id", {}, text));
  const tokens = `${whole(promptTokens)} tokens in, ${whole(completionTokens)} out`;
  return html(
    "div.timeline",
    { "data-request": id },
    html("div.line", {}, html("span.id", {}, id), outcome(code)),
    html("p.quiet", {}, `${duration(seconds)} from ${clock(startedAt)} · ${tokens}`),
    html("p.line.quiet.small", {}, known.map(fact)),
    spans.length
      ? [html("div.legend.totals", {}, PHASES.map(total)), html("ol", {}, spans.map(entry))]
      : html("p", {}, "It did not reach the queue."),
  );
}
