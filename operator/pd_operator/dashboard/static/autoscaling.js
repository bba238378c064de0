// What the autoscaler decided for each pool, and why.

import { badge, html } from "./dom.js";
import { plural } from "./format.js";

const TONES = {
  TargetUnreachable: "bad",
  MaxReplicas: "busy",
  MaxRanks: "busy",
  NoFigures: "busy",
  ScaledByHand: "busy",
};

export function autoscaling({ headline, missingTarget, applied, pools }) {
  const decision = ([role, { desiredReplicas, cause, reason }]) =>
    html(
      "div",
      { "data-role": role },
      html(
        "div.line",
        {},
        html("strong", {}, plural(desiredReplicas, `${role} worker`)),
        badge(cause, TONES[cause] ?? "quiet"),
      ),
      html("p.quiet", {}, reason),
    );
  return [
    html(
      "header",
      {},
      html("h2", {}, "Autoscaling"),
      !applied && badge("Only recommending", "quiet"),
      missingTarget && badge("Below target", "bad"),
    ),
    html("p", {}, headline),
    Object.entries(pools).map(decision),
  ];
}
