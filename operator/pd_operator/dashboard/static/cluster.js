// One cluster's page: its health and bottleneck, its workers, charts, events and requests.

import { autoscaling } from "./autoscaling.js";
import { Charts, SPAN_SECONDS } from "./charts.js";
import { badge, html, patch, toneOf } from "./dom.js";
import { clock } from "./format.js";
import { Requests } from "./requests.js";
import { ask } from "./routes.js";
import { topology } from "./topology.js";

const STALE_SECONDS = 7;
const SEVERITY_TONES = { ok: "good", limited: "busy", down: "bad" };

export class ClusterView {
  #key;
  #points = [];
  #head = html("div.head");
  #topology = html("section.topology", { "aria-label": "Topology" });
  #autoscaling = html("section.panel.autoscaling", { hidden: true });
  #charts = new Charts();
  #events = html("section.panel.events");
  #requests;
  #body;

  constructor({ namespace, name }) {
    this.#key = { namespace, name };
    this.#requests = new Requests(this.#key);
    this.#body = html(
      "div.view",
      { hidden: true },
      this.#topology,
      this.#autoscaling,
      this.#charts.node,
      html("div.pair", {}, this.#events, this.#requests.node),
    );
    this.node = html("div.view", {}, this.#head, this.#body);
  }

  open(requestId) {
    this.#requests.open(requestId);
  }

  ask() {
    return ask("cluster", { ...this.#key, since: this.#points.at(-1)?.at ?? 0 });
  }

  draw({ now, cluster }) {
    this.#body.hidden = !cluster;
    if (!cluster) {
      patch(this.#head, html("p.panel.empty", {}, `There is no cluster named ${this.#key.name}.`));
      return null;
    }
    this.#points = this.#points
      .concat(cluster.points)
      .filter((point) => point.at >= now - SPAN_SECONDS);

    patch(this.#head, head(cluster));
    patch(this.#topology, topology(cluster, now));
    this.#autoscaling.hidden = !cluster.autoscaling;
    patch(this.#autoscaling, cluster.autoscaling && autoscaling(cluster.autoscaling));
    this.#charts.draw(this.#points, now);
    patch(this.#events, events(cluster.events));
    this.#requests.refresh();
    return staleness(cluster, now);
  }
}

function staleness({ heardAt, coordinators }, now) {
  const answering = coordinators.some((coordinator) => coordinator.answer);
  if (!heardAt || answering || now - heardAt < STALE_SECONDS) return null;
  return `No coordinator has answered since ${clock(heardAt)}, so the charts end there.`;
}

function head({ name, namespace, model, endpoint, transport, health, bottleneck }) {
  const facts = [
    ["Namespace", namespace],
    ["Model", model],
    ["Endpoint", endpoint],
    ["KV transport", transport],
  ];
  return [
    html(
      "div.title",
      {},
      html("h1", {}, name),
      badge(health.state),
      html(
        "dl.facts",
        {},
        facts.map(
          ([term, fact]) => fact && html("div", {}, html("dt", {}, term), html("dd", {}, fact)),
        ),
      ),
    ),
    html(
      "div.callout",
      { "data-tone": SEVERITY_TONES[bottleneck?.severity] ?? "quiet" },
      html("p.sentence", {}, bottleneck?.sentence ?? "Waiting for a coordinator's figures."),
      health.message &&
        html(
          "p.cause",
          { "data-tone": toneOf(health.state) },
          health.reason && [html("strong", {}, health.reason), " · "],
          health.message,
        ),
    ),
  ];
}

function events(list) {
  const entry = ({ at, reason, message, warning, count }) =>
    html(
      "li",
      { "data-tone": warning ? "bad" : "quiet" },
      html("time.quiet", {}, clock(at)),
      html("div", {}, html("strong", {}, reason), " · ", message, count > 1 && ` (${count} times)`),
    );
  return [
    html("h2", {}, "Recent events"),
    list.length
      ? html("ol", { tabindex: 0, "aria-label": "Events, newest first" }, list.map(entry))
      : html("p.quiet", {}, "Nothing has happened since the operator started."),
  ];
}
