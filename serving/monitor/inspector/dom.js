// Elements are built from nodes and strings, never from markup, so that users' text stays text.

export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

export const section = (title, ...children) =>
  h("section", { "aria-label": title }, h("h2", {}, title), children);

export const note = (...children) => h("p", { className: "quiet" }, children);

export const warning = (...children) => h("p", { className: "warning" }, children);

export const link = (href, ...children) => h("a", { href }, children);

export const code = (text) => h("code", {}, text);

export const controls = (...children) => h("div", { className: "controls" }, children);

export const pair = (...children) => h("div", { className: "pair" }, children);

/** The terms and values of `object`, without those that are not set. */
export const facts = (object) =>
  h("dl", {}, Object.entries(object).map(([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value))));

export const labelled = (text, control) => h("label", {}, `${text} `, control);

/** A box that scrolls, by keyboard too. */
export const box = (className, label, ...children) =>
  h("div", { className, tabIndex: 0, role: "group", "aria-label": label }, children);

/** A cell is what goes into a `td`, or a `td` or `th` itself. It names its column for phones. */
export function table(columns, rows) {
  const cell = (item, i) => (item instanceof HTMLTableCellElement ? item : h("td", { "data-column": columns[i] }, item));
  const head = h("tr", {}, columns.map((name) => h("th", { scope: "col" }, name)));
  const body = rows.map((row) => h("tr", {}, row.map(cell)));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, body));
}

/** Gives a `select` these [value, text] pairs. It is left alone if it has them, as it may be open. */
export function setOptions(select, pairs, initial) {
  const values = pairs.map(([value]) => String(value));
  if (JSON.stringify(values) === JSON.stringify([...select.options].map((o) => o.value))) return select;
  const chosen = select.options.length && values.includes(select.value) ? select.value : initial;
  fill(select, pairs.map(([value, text]) => h("option", { value }, text)));
  select.value = chosen ?? values[0];
  return select;
}

export function shade(element, weight) {
  element.classList.add("shaded");
  element.style.setProperty("--weight", weight);
  return element;
}
