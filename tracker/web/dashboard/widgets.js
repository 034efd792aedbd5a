import { now, queryOf, viewer } from "./api.js";
import { h } from "./dom.js";
import { duration, exactTime, toneOf } from "./format.js";

// All of a view's state is in its address, so any view can be shared.
export const href = (page, query = {}) => `#/${[page].flat().map(encodeURIComponent).join("/")}${queryOf(query)}`;

export const link = (page, query, ...content) => h("a", { href: href(page, query) }, content);

export const workerLink = (name) => h("a.name", { href: href(["workers", name]), "data-key": name }, name);

export const idLink = (page, id) => h("a", { href: href([page, id]), "data-key": id }, h("code", {}, id));

export const userLink = (page, user) => [
  h("a.name", { href: href(page, { user }), "data-key": user }, user),
  user === viewer.user && h("span.chip", {}, "you"),
];

export const badge = (word) => h(`span.badge.${toneOf(word)}`, {}, word);

export const muted = (...content) => h("span.muted", {}, content);

// With a `page`, each is a link to all there that have this tag.
export function chips(pairs, page) {
  const texts = Object.entries(pairs ?? {}).map(([name, value]) => `${name}=${value}`);
  const chip = (tag) =>
    page ? h("a.chip", { href: href(page, { tag }), "data-key": tag }, tag) : h("span.chip", {}, tag);
  return texts.length > 0 && h("span.chips", {}, texts.map(chip));
}

export const heading = (title, ...aside) => h("div.heading", {}, h("h1", {}, title), h("div.aside", {}, aside));

export const card = (title, aside, ...content) =>
  h(
    "section.card",
    { "data-key": title?.textContent ?? title },
    title && h("div.heading", {}, h("h2", {}, title), aside),
    content,
  );

export const empty = (...content) => h("p.empty", {}, content);

export function commandLine(text) {
  const onclick = ({ target }) => {
    getSelection().selectAllChildren(target.previousSibling);
    // Unlike `navigator.clipboard`, this works on a page without TLS too.
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  return h("div.with-copy", {}, h("pre.copyable", {}, text), h("button", { type: "button", onclick }, "Copy"));
}

export const trackerAddress = () => new URL(".", location).href.replace(/\/$/, "");

export function facts(pairs) {
  const fact = ([name, value]) => value && [h("dt", { "data-key": name }, name), h("dd", { "data-key": name }, value)];
  return h("dl", {}, Object.entries(pairs).map(fact));
}

// The time since a moment, or until it. It runs without the page being drawn again.
export const timer = (moment, direction = 1) =>
  h(
    "time",
    { "data-moment": moment, "data-direction": direction, title: exactTime(moment) },
    elapsed(moment, direction),
  );

const elapsed = (moment, direction) => duration(Math.floor(direction * (now() - moment)));

export function advanceTimers() {
  for (const { dataset, firstChild } of document.querySelectorAll("time")) {
    const text = elapsed(dataset.moment, dataset.direction);
    if (firstChild.data !== text) firstChild.data = text;
  }
}

export const ago = (moment) => moment && [timer(moment), " ago"];

export const when = (moment) => moment && [exactTime(moment), " ", muted("(", ago(moment), ")")];

// `columns` maps each title to a function from an item to its cell. Columns with no content are left out.
export function table(items, columns, whenEmpty) {
  if (!items.length) return empty(whenEmpty);
  const all = Object.entries(columns).map(([title, cell]) => ({ title, cells: items.map(cell) }));
  const used = all.filter(({ cells }) => cells.some((cell) => cell || cell === 0));
  const titles = used.map(({ title }) => h("th", {}, title));
  const cellsOf = (index) =>
    used.map(({ title, cells }) => h("td", { "data-title": title, "data-key": `column ${title}` }, cells[index]));
  const rows = items.map((item, index) => h("tr", { "data-key": keyOf(item) }, cellsOf(index)));
  return h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows));
}

const keyOf = (item) => item.id ?? item.name ?? item.at ?? item.lease;

// A table that does not fit its card becomes a list of labelled values. It stays one until the window's size changes,
// so that updates do not make it go back and forth.
export function stackWideTables({ afresh = false } = {}) {
  for (const table of document.querySelectorAll(afresh ? "table" : "table:not([data-stacked])")) {
    table.removeAttribute("data-stacked");
    const room = table.parentElement.clientWidth - 2 * (table.offsetLeft - table.parentElement.offsetLeft);
    table.toggleAttribute("data-stacked", table.offsetWidth > room + 4);
  }
}
