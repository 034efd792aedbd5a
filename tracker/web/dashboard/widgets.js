import { queryOf } from "./api.js";
import { h } from "./dom.js";
import { toneOf } from "./format.js";

export const PAGE_ROWS = 50;
export const SPANS = { "10m": 600, "1h": 3600, "6h": 21600, "24h": 86400, "7d": 604800 };

// All of a view's state is in its address, so any view can be shared.
export const href = (page, query = {}) => `#/${[page].flat().map(encodeURIComponent).join("/")}${queryOf(query)}`;

export const link = (page, query, ...content) => h("a", { href: href(page, query) }, content);

export const workerLink = (name) => link(["workers", name], {}, name);

export const badge = (word) => h(`span.badge.${toneOf(word)}`, {}, word);

export const muted = (...content) => h("span.muted", {}, content);

export const chips = (pairs) =>
  h(
    "span.chips",
    {},
    Object.entries(pairs).map(([name, value]) => h("span.chip", {}, `${name}=${value}`)),
  );

export const heading = (title, ...aside) => h("div.heading", {}, h("h1", {}, title), h("div.aside", {}, aside));

export const card = (title, aside, ...content) =>
  h("section.card", {}, title && h("div.heading", {}, h("h2", {}, title), aside), content);

export const empty = (...content) => h("p.empty", {}, content);

export const facts = (pairs) =>
  h(
    "dl",
    {},
    Object.entries(pairs).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
  );

export const paging = (query, rows = PAGE_ROWS) => ({
  offset: (Math.max(1, Number(query.page) || 1) - 1) * rows,
  limit: rows,
});

// `columns` maps each title to a function from an item to its cell. Columns with no content are left out.
export function table(items, columns, whenEmpty) {
  if (!items.length) return empty(whenEmpty);
  const all = Object.entries(columns).map(([title, cell]) => ({ title, cells: items.map(cell) }));
  const used = all.filter(({ cells }) => cells.some((cell) => cell || cell === 0));
  const row = (_, index) =>
    h(
      "tr",
      {},
      used.map(({ title, cells }) => h("td", { "data-title": title }, cells[index])),
    );
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        used.map(({ title }) => h("th", {}, title)),
      ),
    ),
    h("tbody", {}, items.map(row)),
  );
}

export function pager(page, query, { total, offset, items }, rows = PAGE_ROWS) {
  const number = offset / rows + 1;
  const step = (text, to, possible) => (possible ? link(page, { ...query, page: to }, text) : muted(text));
  const shown = items.length ? `${(offset + 1).toLocaleString()}–${(offset + items.length).toLocaleString()}` : "none";
  const steps = [
    step("Previous", number - 1, number > 1),
    `${shown} of ${total.toLocaleString()}`,
    step("Next", number + 1, offset + rows < total),
  ];
  return (total > rows || offset > 0) && h("nav.pager", { "aria-label": "Pages" }, steps);
}

// `fields` maps each parameter to its choices, or to the hint of a text field.
export function filters(page, query, fields) {
  const controls = Object.entries(fields).map(([name, choices]) => {
    const onchange = (event) => location.assign(href(page, { ...query, [name]: event.target.value, page: "" }));
    const common = { name, onchange, "aria-label": name };
    if (!Array.isArray(choices))
      return h("input", { ...common, type: "search", placeholder: choices, value: query[name] });
    const options = [...new Set([...choices, query[name]])]
      .filter(Boolean)
      .map((each) => h("option", { value: each, selected: each === query[name] }, each));
    return h("select", common, new Option(`Any ${name}`, ""), options);
  });
  return h("div.filters", {}, controls);
}

export const spanOf = (query, otherwise) => (Object.hasOwn(SPANS, query.span) ? query.span : otherwise);

export function spanPicker(page, query, chosen) {
  const choice = (span) => h("a", { href: href(page, { ...query, span }), "aria-current": span === chosen }, span);
  return h("nav.segments", { "aria-label": "Time span" }, Object.keys(SPANS).map(choice));
}
