// One cluster's page: its health, its workers, charts, tenants, events and requests.

import { autoscaling } from "./autoscaling.js";
import { Charts, SPAN_SECONDS } from "./charts.js";
import { html, patch } from "./dom.js";
import { clock } from "./format.js";
import { head } from "./head.js";
import { Requests } from "./requests.js";
import { ask } from "./routes.js";
import { tenants } from "./tenants.js";
import { topology } from "./topology.js";

const STALE_SECONDS = 7;

export class ClusterView {
  #key;
  #points = [];
  #head = html("div.head");
  #topology = html("section.topology", { "aria-label": "Topology" });
  #autoscaling = html("section.panel.autoscaling", { hidden: true });
  #tenants = html("section.panel.tenants", { hidden: true });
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
      this.#tenants,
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
    this.#tenants.hidden = !cluster.tenants.length;
    patch(this.#tenants, tenants(cluster.tenants));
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
