// What the busiest tenants have open, and have used.

import { html } from "./dom.js";
import { whole } from "./format.js";

const COLUMNS = {
  openRequests: "Open",
  requests: "Ended",
  overloaded: "Overloaded",
  promptTokens: "Tokens in",
  completionTokens: "Tokens out",
};

export function tenants(list) {
  const heading = (text, scope) => html("th", { scope }, text);
  const row = (tenant) =>
    html(
      "tr",
      {},
      heading(tenant.name, "row"),
      Object.keys(COLUMNS).map((key) => html("td", {}, whole(tenant[key]))),
    );
  const titles = ["Tenant", ...Object.values(COLUMNS)].map((text) => heading(text, "col"));
  return [
    html(
      "header",
      {},
      html("h2", {}, "Tenants"),
      html("span.quiet", {}, "Since the coordinators started"),
    ),
    html("table", {}, html("thead", {}, html("tr", {}, titles)), html("tbody", {}, list.map(row))),
  ];
}
