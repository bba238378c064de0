// Defines the charts, and the cursor that they share. A pointer, a finger or a key moves it.

import { html, patch } from "./dom.js";
import { age, byteRate, clock, count, duration, percent, rate } from "./format.js";
import { plot, timeAt } from "./plot.js";

export const SPAN_SECONDS = 15 * 60;
const ERROR_COLORS = ["bad", "handoff", "prefill", "neutral", "decode", "queue"];

const series = (label, color, key, style = "area") => ({
  label,
  color,
  style,
  read: (point) => point[key],
});

// A percentile is the lower bound of its bucket, which is 0 for all times up to the first bound.
const percentile = (...described) => ({
  ...series(...described),
  format: (seconds) => (seconds ? duration(seconds) : "≤ 1 ms"),
});

const scaling = (label, color, key, style) => ({
  ...series(label, color, key, style),
  read: (point) => point.autoscaling?.[key],
});

const failureRate = ({ errors }) => Object.values(errors).reduce((sum, each) => sum + each, 0);

const CHARTS = [
  {
    title: "Requests",
    format: rate,
    series: () => [
      series("answered", "neutral", "answered", "stack"),
      { label: "failed", color: "bad", style: "stack", read: failureRate },
    ],
  },
  {
    title: "Tokens",
    format: rate,
    series: () => [
      series("prompt", "prefill", "promptTokens"),
      series("generated", "decode", "completionTokens"),
    ],
  },
  {
    title: "Time to first token",
    format: duration,
    series: () => [
      series("queue", "queue", "queueMean", "stack"),
      series("prefill", "prefill", "prefillMean", "stack"),
      percentile("p95", "ink", "firstTokenP95", "dashed"),
    ],
  },
  {
    title: "Time between tokens",
    format: duration,
    series: () => [
      percentile("p50", "decode", "interTokenP50"),
      percentile("p95", "ink", "interTokenP95", "dashed"),
    ],
  },
  {
    title: "Pool utilization",
    format: percent,
    top: 1,
    series: () => [
      series("prefill", "prefill", "prefillUtilization"),
      series("decode", "decode", "decodeUtilization"),
    ],
  },
  {
    title: "Requests waiting",
    format: count,
    series: () => [
      series("for prefill", "prefill", "prefillWaiting"),
      series("for decode", "decode", "decodeWaiting"),
    ],
  },
  {
    title: "Handoff time",
    format: duration,
    series: () => [
      percentile("p50", "handoff", "handoffP50"),
      percentile("p95", "ink", "handoffP95", "dashed"),
    ],
  },
  {
    title: "Handoff bytes",
    format: byteRate,
    series: () => [series("read by decode", "handoff", "handoffBytes")],
  },
  {
    title: "Prefix cache hits",
    format: percent,
    top: 1,
    series: () => [series("of prompt tokens", "neutral", "cacheHitRatio")],
  },
  { title: "Errors", format: rate, series: errorSeries },
  {
    title: "Attainment",
    format: percent,
    top: 1,
    autoscaled: true,
    series: () => [
      scaling("met both targets", "neutral", "attainment"),
      scaling("target", "ink", "target", "dashed"),
    ],
  },
  {
    title: "Workers wanted",
    format: count,
    autoscaled: true,
    series: () => [scaling("prefill", "prefill", "prefill"), scaling("decode", "decode", "decode")],
  },
];

function errorSeries(points) {
  const codes = [...new Set(points.flatMap((point) => Object.keys(point.errors)))];
  if (!codes.length)
    return [{ label: "of any code", color: "queue", style: "area", read: () => 0 }];
  return codes.map((code, index) => ({
    label: code,
    color: ERROR_COLORS[index % ERROR_COLORS.length],
    style: "stack",
    read: (point) => point.errors[code] ?? 0,
  }));
}

export class Charts {
  #points = [];
  #now = 0;
  #cursor = null;
  #caption = html("span.quiet");
  #figures = CHARTS.map(({ title }) => html("figure.panel.chart", { "data-chart": title }));
  #grid = html(
    "div.charts",
    { tabindex: 0, role: "group", "aria-label": "Charts. The arrow keys move through time." },
    this.#figures,
  );
  node = html(
    "section",
    {},
    html("header.caption", {}, html("h2", {}, "Traffic"), this.#caption),
    this.#grid,
  );

  constructor() {
    for (const type of ["pointerdown", "pointermove"])
      this.#grid.addEventListener(type, (event) => this.#follow(event));
    this.#grid.addEventListener("keydown", (event) => this.#step(event));
    // A finger leaves whenever it lifts, and its reading stays until it touches something else.
    this.#grid.addEventListener("pointerleave", (event) => {
      if (event.pointerType !== "touch") this.#move(null);
    });
    this.#grid.addEventListener("blur", () => this.#move(null));
    let width;
    new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width !== width) requestAnimationFrame(() => this.#render());
      width = contentRect.width;
    }).observe(this.#grid);
  }

  draw(points, now) {
    [this.#points, this.#now] = [points, now];
    this.#render();
  }

  // The time axis covers only the minutes that have data, so a short history fills the chart.
  get #range() {
    const covered = this.#now - (this.#points[0]?.at ?? this.#now);
    return [this.#now - 60 * Math.max(Math.ceil(covered / 60), 1), this.#now];
  }

  #follow(event) {
    const drawing = event.target.closest(".chart")?.querySelector("svg");
    if (!drawing) return;
    const { left, width } = drawing.getBoundingClientRect();
    const at = timeAt(event.clientX - left, width, this.#range);
    const distance = (point) => Math.abs(point.at - at);
    this.#move(this.#points.reduce((a, b) => (distance(a) < distance(b) ? a : b), this.#points[0]));
  }

  #step(event) {
    const last = this.#points.length - 1;
    const index = this.#cursor ? this.#points.indexOf(this.#cursor) : last;
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
    if (event.key === "Escape") this.#move(null);
    if (next === undefined) return;
    event.preventDefault();
    this.#move(this.#points[Math.max(0, Math.min(next, last))]);
  }

  #move(point) {
    if (point === this.#cursor) return;
    this.#cursor = point;
    this.#render();
  }

  #render() {
    const [points, range, cursor] = [this.#points, this.#range, this.#cursor];
    const shown = cursor ?? points.at(-1);
    const span = age(range[1] - range[0]);
    this.#caption.textContent = cursor ? `At ${clock(cursor.at)}` : `The last ${span}`;
    const isAutoscaled = Boolean(points.at(-1)?.autoscaling);
    CHARTS.forEach((chart, index) => {
      this.#figures[index].hidden = Boolean(chart.autoscaled) && !isAutoscaled;
    });
    const widths = this.#figures.map((figure) => figure.clientWidth);
    CHARTS.forEach((chart, index) => {
      if (this.#figures[index].hidden) return;
      const lines = chart.series(points);
      const key = ({ label, color, style, read, format = chart.format }) => {
        const value = shown && read(shown);
        return html(
          `span.key.${color}.${style}`,
          {},
          html("b", {}, value == null ? "–" : format(value)),
          label,
        );
      };
      patch(
        this.#figures[index],
        html("figcaption", {}, html("h3", {}, chart.title), html("div.legend", {}, lines.map(key))),
        plot({ ...chart, lines, points, range, cursor, width: widths[index] }),
      );
    });
  }
}
