// Draws the coordinators, both pools, and each worker with its ranks and its KV memory.

import { badge, bar, html, toneOf } from "./dom.js";
import { age, percent, plural, whole } from "./format.js";

const BLOCK_STATES = ["held", "quarantined", "cached", "free"];
const VISIBLE_WORKERS = 4;

export function topology(cluster, now) {
  return [
    html(
      "div.panel.coordinators",
      {},
      html("h2", {}, "Coordinators"),
      cluster.coordinators.length
        ? html("ul", {}, cluster.coordinators.map(coordinator))
        : html("span.quiet", {}, "None is within the operator's reach."),
    ),
    pool("prefill", cluster, now),
    html("div.handoff", { "aria-hidden": "true" }, "KV"),
    pool("decode", cluster, now),
  ];
}

function coordinator({ name, state, answer }) {
  if (!answer) return html("li", {}, html("strong", {}, name), badge(state));
  const { active, queued } = answer.requests;
  return html(
    "li",
    {},
    html("strong", {}, name),
    badge(state),
    html("span.quiet", {}, `${active} active · ${queued} queued · up ${age(answer.uptimeSeconds)}`),
  );
}

function pool(role, { pools, bottleneck, paused }, now) {
  const { readyReplicas, desiredReplicas, device, waiting, workers, revision } = pools[role];
  const limiting = bottleneck?.pool === role;
  const facts = [
    `${readyReplicas ?? "?"} of ${desiredReplicas} ready`,
    device === "Cuda" ? "GPU" : device?.toUpperCase(),
    waiting > 0 && `${plural(waiting, "request")} waiting`,
  ];
  return html(
    "div.panel.pool",
    { "data-role": role },
    html(
      "header",
      {},
      html("h2", {}, role === "prefill" ? "Prefill" : "Decode"),
      html("span.quiet", {}, facts.filter(Boolean).join(" · ")),
      limiting && badge("Bottleneck"),
    ),
    rollout(pools[role], paused),
    workers.length
      ? html(
          "ul.workers",
          {},
          inOrder(workers).map((row) => worker(row, revision, now)),
        )
      : html("p.quiet", {}, "No workers."),
  );
}

function rollout({ workers, revision, desiredReplicas }, paused) {
  if (workers.every((row) => row.revision === revision)) return null;
  const done = workers.filter((row) => row.revision === revision && row.state === "Ready").length;
  const text = `${done} of ${desiredReplicas} ready at ${revision}`;
  return html(
    "div.rollout",
    {},
    html("span", {}, html("strong", {}, paused ? "Rollout paused " : "Rolling out "), text),
    bar(text, [["progress", 0, Math.min(done / Math.max(desiredReplicas, 1), 1)]]),
  );
}

const tone = ({ state, note }) => (note && toneOf(note.kind) === "bad" ? "bad" : toneOf(state));

// If a pool has too many workers to show without scrolling, the unhealthy ones come first.
function inOrder(workers) {
  const urgency = (row) => ["bad", "quiet", "busy", "good"].indexOf(tone(row));
  return workers.length > VISIBLE_WORKERS
    ? [...workers].sort((a, b) => urgency(a) - urgency(b))
    : workers;
}

function worker(row, newest, now) {
  const { name, incarnation, state, revision, since, stage, note, kernels, facts, warnings, view } = row;
  const parts = [kernels && `${kernels} kernels`, ...facts].filter(Boolean);
  const live = view?.blocks.total > 0 && toneOf(state) !== "bad";
  const lifetime = since && `${state.toLowerCase()} for ${age(now - since)}`;
  return html(
    "li.worker",
    {
      "data-worker": name,
      "data-incarnation": incarnation,
      "data-tone": tone({ state, note }),
    },
    html(
      "div.line",
      {},
      html("strong", { title: `Incarnation ${incarnation}` }, name),
      badge(state),
      html("code", { title: "Revision" }, revision, revision !== newest && " (old)"),
      live &&
        html(
          "span.load",
          {},
          `${percent(view.busyRatio)} busy · ${plural(view.routes, "request")}`,
        ),
    ),
    stage && starting(stage),
    live && memory("KV", view.blocks),
    live && view.hostBlocks.total > 0 && memory("Host", view.hostBlocks),
    html(
      "div.line.small",
      {},
      view && ranks(view),
      html("span.quiet", {}, details(view, lifetime)),
    ),
    parts.length > 0 && html("p.parts.small.quiet", {}, parts.join(" · ")),
    note &&
      html(
        "p.note",
        { "data-tone": toneOf(note.kind) },
        html("strong", {}, note.kind),
        " · ",
        note.text,
      ),
    warnings.map(({ reason, message }) =>
      html("p.warning", { "data-tone": "busy" }, html("strong", {}, reason), " · ", message),
    ),
  );
}

function starting({ text, progress }) {
  const said = progress == null ? text : `${text}, ${percent(progress)}`;
  return html("div.starting", {}, said, progress != null && bar(said, [["progress", 0, progress]]));
}

function memory(title, blocks) {
  let start = 0;
  const parts = BLOCK_STATES.map((state) => {
    const share = blocks[state] / blocks.total;
    start += share;
    return [state, start - share, share];
  });
  return html(
    "div.memory",
    {},
    bar(`${title}: ${whole(blocks.held)} of ${whole(blocks.total)} blocks held`, parts),
    html(
      "div.legend",
      {},
      html("span", {}, `${title} blocks`),
      BLOCK_STATES.map((state) =>
        html(
          `span.key.${state}`,
          { "data-none": !blocks[state] },
          html("b", {}, whole(blocks[state])),
          state,
        ),
      ),
    ),
  );
}

// Draws one square for each rank, grouped by pipeline stage.
function ranks({ tensorParallel, pipelineParallel, rankPids }) {
  const square = (rank) =>
    html(
      "span.rank",
      { title: `Rank ${rank}${rankPids[rank] ? `, pid ${rankPids[rank]}` : ""}` },
      rank,
    );
  const stage = (_, index) =>
    html(
      "span.stage",
      {},
      Array.from({ length: tensorParallel }, (_, at) => square(index * tensorParallel + at)),
    );
  return html(
    "span.ranks",
    {},
    Array.from({ length: pipelineParallel }, stage),
    html("span.quiet", {}, `TP ${tensorParallel} × PP ${pipelineParallel}`),
  );
}

function details(view, lifetime) {
  const nodes = new Set(view?.pods.map((pod) => pod.node).filter(Boolean));
  const where = nodes.size > 0 && `on ${[...nodes].join(", ")}`;
  return [where, lifetime].filter(Boolean).join(" · ");
}
