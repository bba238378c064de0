// Draws one time series chart as SVG. charts.js decides what each chart shows.

import { svg } from "./dom.js";
import { age } from "./format.js";

const HEIGHT = 112;
const MARGIN = { left: 58, right: 14, top: 10, bottom: 24 };

export function timeAt(x, width, [from, to]) {
  return from + ((x - MARGIN.left) / (width - MARGIN.left - MARGIN.right)) * (to - from);
}

export function plot({ title, lines, points, range: [from, to], cursor, width, format, top }) {
  const bands = stack(lines, points);
  const highest = Math.max(0, ...bands.flatMap((band) => band.flat().map(({ high }) => high)));
  const ceiling = top ?? roundUp(highest);
  const [right, floor] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (at) => (MARGIN.left + ((at - from) / (to - from)) * (right - MARGIN.left)).toFixed(1);
  const y = (value) => (floor - (value / ceiling) * (floor - MARGIN.top)).toFixed(1);

  const level = (value) => [
    svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
    svg(
      "text",
      { x: MARGIN.left - 7, y: y(value), dy: "0.32em", "text-anchor": "end" },
      value && format(value),
    ),
  ];
  const edge = (run, side) => run.map((sample) => `${x(sample.at)} ${y(sample[side])}`).join("L");
  const line = ({ color, style }, index) => {
    const runs = bands[index];
    const outline = (run) => `M${edge(run, "high")}L${edge([...run].reverse(), "low")}Z`;
    // A stacked band gets no edge, which would outline the one beneath wherever it is itself zero.
    if (style === "stack") {
      const sliver = ([{ at, low, high }]) => `M${x(at)} ${y(high)}h-2V${y(low)}h2Z`;
      const d = runs.map((run) => (run.length > 1 ? outline : sliver)(run)).join("");
      return svg("g", { class: `${color} stack` }, svg("path", { class: "fill", d }));
    }
    return svg(
      "g",
      { class: `${color} ${style}` },
      style !== "dashed" && svg("path", { class: "fill", d: runs.map(outline).join("") }),
      // The zero-length segment `h0` makes a single sample show as a dot.
      svg("path", { class: "stroke", d: runs.map((run) => `M${edge(run, "high")}h0`).join("") }),
    );
  };
  return svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `${title}: at most ${format(highest)}` },
    [0, ceiling / 2, ceiling].map(level),
    svg("text", { x: MARGIN.left, y: HEIGHT - 8 }, `${age(to - from)} ago`),
    svg("text", { x: right, y: HEIGHT - 8, "text-anchor": "end" }, "now"),
    lines.map(line),
    cursor?.at >= from &&
      svg("line", {
        class: "cursor",
        x1: x(cursor.at),
        x2: x(cursor.at),
        y1: MARGIN.top,
        y2: floor,
      }),
  );
}

// Splits each line into unbroken runs of samples, so that nothing is drawn across a gap.
function stack(lines, points) {
  const stacked = points.map(() => 0);
  return lines.map(({ read, style }) => {
    const runs = [[]];
    points.forEach((point, index) => {
      const value = read(point);
      if (value == null || point.followsGap) runs.push([]);
      if (value == null) return;
      const low = style === "stack" ? stacked[index] : 0;
      if (style === "stack") stacked[index] += value;
      runs.at(-1).push({ at: point.at, low, high: low + value });
    });
    return runs.filter((run) => run.length);
  });
}

// Rounds up to a number whose half is also round, since the axis is labelled at half its height.
function roundUp(value) {
  if (value <= 0) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}
