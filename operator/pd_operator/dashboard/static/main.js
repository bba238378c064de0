// Chooses the view from the URL, refreshes it, and shows a banner when its data is stale.
//
// A view has a `node`, an `ask()` for its data, and a `draw(answer)` that returns why that data is
// stale, if it is.

import { ClusterView } from "./cluster.js";
import { doubt, patch } from "./dom.js";
import { clock } from "./format.js";
import { ListView } from "./list.js";
import { ask, currentRoute, link } from "./routes.js";

const REFRESH_MS = 2000;
const [main, banner, freshness] = ["main", "stale", "freshness"].map((id) =>
  document.getElementById(id),
);

let view, shown, timer, answeredAt;
let latest = 0;

function navigate() {
  const route = currentRoute();
  const wanted = route.name ? link(route) : "#/";
  if (wanted !== shown) {
    shown = wanted;
    view = route.name ? new ClusterView(route) : new ListView();
    document.title = route.name ? `${route.name} · pdcluster` : "pdcluster";
    main.replaceChildren(view.node);
  }
  view.open?.(route.request);
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const answer = await view.ask();
  if (turn !== latest) return;
  // A hidden tab stops refreshing, which lets the operator slow its scraping.
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  answeredAt = answer?.now ?? answeredAt;
  const since = answeredAt ? ` What you see is from ${clock(answeredAt)}.` : "";
  const stale = answer ? view.draw(answer) : `The operator does not answer.${since}`;
  if (!answer) doubt(main);
  banner.hidden = !stale;
  patch(banner, stale);
  freshness.textContent = stale ? "Stale" : "Live";
  document.body.classList.toggle("is-stale", Boolean(stale));
}

if (!location.hash) {
  const clusters = (await ask("clusters"))?.clusters ?? [];
  if (clusters.length === 1) history.replaceState(null, "", link(clusters[0]));
}
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  doubt(main);
  refresh();
});
navigate();
