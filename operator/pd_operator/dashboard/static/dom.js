// Builds and updates the page. Strings only ever become text nodes, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === true) node.setAttribute(name, "");
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// Makes an element, as in `html("p.note.quiet", { title }, "text", child)`. Children that are null
// or false are left out.
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  return fill(node, attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Replaces the children of `parent`. It reuses the existing nodes where it can, so that a refresh
// keeps the keyboard focus and any selected text.
export function patch(parent, ...children) {
  const wanted = [...fill(document.createElement("div"), {}, children).childNodes];
  wanted.forEach((next, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(next);
    else if (present.nodeName !== next.nodeName) present.replaceWith(next);
    else if (!present.isEqualNode(next)) update(present, next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(present, next) {
  if (present.nodeType === Node.TEXT_NODE) {
    present.data = next.data;
    return;
  }
  for (const name of present.getAttributeNames()) {
    if (!next.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) present.setAttribute(name, value);
  patch(present, ...next.childNodes);
}

const TONES = {
  good: ["Ready", "ok", "Replaced"],
  bad: ["Lost", "Failed", "Degraded", "Unavailable", "Silent"],
  quiet: ["Unknown", "Asleep", "Away", "cancelled"],
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "busy";
}

export function badge(state, tone = toneOf(state)) {
  return html("span.badge", { "data-tone": tone }, state);
}

// Takes back what the page says is well, once nothing confirms it. The next `patch` undoes this.
export function doubt(root) {
  for (const node of root.querySelectorAll('.badge[data-tone="good"], .badge.verdict')) {
    if (node.closest(".requests")) continue;
    node.dataset.tone = "quiet";
    node.textContent = "Unknown";
  }
  for (const node of root.querySelectorAll(".callout")) node.dataset.tone = "quiet";
  for (const node of root.querySelectorAll(".sentence, .summary"))
    node.textContent = "Nothing shows whether it serves.";
  for (const node of root.querySelectorAll(".advice, .evidence")) node.remove();
}

export function verdict({ state }) {
  return html("span.badge.verdict", { "data-tone": toneOf(state) }, state);
}

// Draws a bar from [class, start, length] parts, where start and length are fractions of its width.
export function bar(label, parts) {
  const percent = (share) => `${(100 * share).toFixed(2)}%`;
  return svg(
    "svg",
    { class: "bar", role: "img", "aria-label": label },
    parts.map(([name, start, length]) =>
      svg("rect", { class: name, x: percent(start), width: percent(length), height: "100%" }),
    ),
  );
}
