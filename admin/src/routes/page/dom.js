// Makes elements, and brings the page up to date. Names come from clusters and clients, so they only ever go in as text.

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Among its siblings, an element with a key stands for the same thing in every update.
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// A column has a `title`, and a function that gives the `cell` for an item. One of `words` is set left, and wraps.
export function table(columns, items, keyOf, heading = column => el("th", classOf(column), column.title)) {
  const cell = (column, item) => el("td", classOf(column), ...[column.cell(item)].flat());
  const row = item => keyed(keyOf(item), el("tr", "", ...columns.map(column => cell(column, item))));
  const head = el("thead", "", el("tr", "", ...columns.map(heading)));
  const box = el("div", "scroll", el("table", "", head, el("tbody", "", ...items.map(row))));
  box.tabIndex = 0;
  return keyed("table", box);
}

export const classOf = column => column.words ? "words" : "";

export function section(key, title, ...children) {
  return keyed(key, el("section", "", el("h2", "", title), ...children));
}

export function notices({errors, warnings}) {
  return [...errors.map(text => el("p", "bad", text)), ...warnings.map(text => el("p", "warn", text))];
}

// A value that is null leaves a gap.
export function plot(values, top) {
  const [svg, path] = ["svg", "path"].map(tag => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const step = (value, i) => {
    if (value === null) return "";
    const point = `${(i + 1) * 2},${(23 - 22 * value / top).toFixed(1)}`;
    return (values[i - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  };
  path.setAttribute("d", values.map(step).join(""));
  svg.setAttribute("aria-hidden", "true");
  svg.append(path);
  return svg;
}

// Changes only what differs, so that scrolling, focus and a selection stay.
export function updateChildren(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const pairs = wanted.map(node => [spare.get(kindOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const [old, node] of pairs) {
    if (old) updateNode(old, node);
    if (old === place) place = place.nextSibling;
    else parent.insertBefore(old ?? node, place);
  }
}

const kindOf = node => `${node.nodeName} ${node.dataset?.key}`;

function updateNode(old, node) {
  if (old.isEqualNode(node)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const {name, value} of node.attributes) old.setAttribute(name, value);
  updateChildren(old, [...node.childNodes]);
}
