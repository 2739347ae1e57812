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

export const labelled = (text, control) => h("label", {}, `${text} `, control);

/** A box that scrolls, by keyboard too. */
export const box = (className, label, ...children) =>
  h("div", { className, tabIndex: 0, role: "group", "aria-label": label }, children);

/** A cell is what goes into a `td`, or a `td` or `th` itself. */
export function table(columns, rows) {
  const cell = (item) => (item instanceof HTMLTableCellElement ? item : h("td", {}, item));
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

const digits = (count) => new Intl.NumberFormat("en", { maximumSignificantDigits: count });
export const number = (value, count = 4) => (value == null ? "–" : digits(count).format(value));

export const time = (seconds) => new Date(seconds * 1000).toLocaleString();

/** `allow` is green only once all of the sequence is checked. */
export function verdict({ action, status }) {
  const kind = action === "allow" && status !== "checked" ? status : action;
  return h("span", { className: `badge ${kind}` }, kind);
}

/** A report is `enforced` also if its prompt was cut, and then answered. */
export const wasStopped = ({ action, enforced }) => enforced && action === "block";

/** In monitor mode only a scan cuts, and its report is not `enforced`. */
export const wasCut = ({ redactions, enforced, passes, removed }) => redactions.length > 0 && (enforced || passes > 1 || !!removed);

export function statusText(report) {
  const effect = wasStopped(report) ? ", stopped" : wasCut(report) ? ", cut" : "";
  return report.status + (report.reason ? ` (${report.reason})` : "") + effect;
}
