// Lists the clusters, one on each line, with the unhealthy ones first.

import { headline } from "./head.js";
import { html, patch, verdict } from "./dom.js";
import { rate } from "./format.js";
import { ask, link } from "./routes.js";

const URGENCY = [
  ...["Unavailable", "Degraded", "Unknown", "Draining"],
  ...["Starting", "Progressing", "Ready", "Asleep"],
];

export class ListView {
  node = html("div.view");

  ask() {
    return ask("clusters");
  }

  draw({ clusters }) {
    clusters.sort((a, b) => URGENCY.indexOf(a.health.state) - URGENCY.indexOf(b.health.state));
    patch(
      this.node,
      html("h1", {}, "Clusters"),
      clusters.length
        ? html("ul.panel.clusters", {}, clusters.map(line))
        : html("p.panel.empty", {}, "There is no PDCluster yet. Apply one, and it appears here."),
    );
  }
}

function line(cluster) {
  const { health, pools, requestRate } = cluster;
  const figure = (name, value) => html("div.figure", {}, html("span.quiet", {}, name), value);
  const ready = (pool) => `${pool.readyReplicas ?? "?"} of ${pool.desiredReplicas}`;
  return html(
    "li",
    {},
    html(
      "div.identity",
      {},
      html("a", { href: link(cluster) }, cluster.name),
      html("div.quiet", {}, [cluster.namespace, cluster.model].filter(Boolean).join(" · ")),
    ),
    html("div", {}, verdict(health)),
    figure("Prefill", ready(pools.prefill)),
    figure("Decode", ready(pools.decode)),
    figure("Requests", requestRate == null ? "–" : rate(requestRate)),
    html("div.summary", {}, headline(cluster), health.message && ` ${health.message}`),
  );
}
