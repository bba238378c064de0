// Formats numbers with three significant digits and a unit.

const digits = (value) => String(Number(value.toPrecision(3)));

function scaled(value, step, units) {
  let index = 0;
  for (; value >= 999.5 && index < units.length - 1; index++) value /= step;
  return (value < 1 ? String(Number(value.toFixed(2))) : digits(value)) + units[index];
}

export const count = (value) => scaled(value, 1000, ["", "k", "M", "G"]);
export const rate = (value) => `${count(value)}/s`;
export const byteRate = (value) => scaled(value, 1000, [" B/s", " kB/s", " MB/s", " GB/s"]);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const whole = (value) => value.toLocaleString("en-US");
export const plural = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${scaled(seconds * 1000, 1, [""])} ms`;
  return seconds < 120 ? `${digits(seconds)} s` : `${digits(seconds / 60)} min`;
}

export function age(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 0)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

export const clock = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleTimeString("en-GB");
