// The top of a cluster's page: its verdict, what that means, and why.

import { html, toneOf, verdict } from "./dom.js";
import { age } from "./format.js";

// While all is well, the headline is what limits the fleet.
export function headline({ health, bottleneck }) {
  return (health.state === "Ready" && bottleneck?.sentence) || health.headline;
}

export function head(cluster) {
  const { name, health, bottleneck, evidenceSeconds } = cluster;
  const facts = [
    ["Namespace", cluster.namespace],
    ["Model", cluster.model],
    ["Rolling out", cluster.nextModel],
    ["Endpoint", cluster.endpoint],
    ["KV transport", cluster.transport],
  ];
  const isReady = health.state === "Ready";
  const isLimited = bottleneck?.severity === "limited";
  const fact = ([term, text]) =>
    text && html("div", { "data-fact": term }, html("dt", {}, term), html("dd", {}, text));
  return [
    html(
      "div.title",
      {},
      html("h1", {}, name),
      verdict(health),
      evidenceSeconds != null &&
        html("span.evidence.quiet.small", {}, `asked ${age(evidenceSeconds)} ago`),
      html("dl.facts", {}, facts.map(fact)),
    ),
    html(
      "div.callout",
      { "data-tone": isReady && isLimited ? "busy" : toneOf(health.state) },
      html("p.sentence", {}, headline(cluster)),
      health.message &&
        html(
          "p.cause",
          {},
          health.reason && [html("strong", {}, health.reason), " · "],
          health.message,
        ),
      !isReady && isLimited && html("p.advice", {}, bottleneck.sentence),
    ),
  ];
}
