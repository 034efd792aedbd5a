// Filters, pages and spans of time. Each reads the address's query, and changes the view by changing that.

import { viewer } from "./api.js";
import { h } from "./dom.js";
import { href, link, muted } from "./widgets.js";

const PAGE_ROWS = 50;
export const SPANS = { "10m": 600, "1h": 3600, "6h": 21600, "24h": 86400, "7d": 604800, "30d": 2592000 };
export const TAG_FIELD = { placeholder: "Tag: NAME=VALUE", pattern: ".+=.*", title: "NAME=VALUE" };

export const paging = (query, rows = PAGE_ROWS) => ({
  offset: (Math.max(1, Math.floor(query.page) || 1) - 1) * rows,
  limit: rows,
});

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

// `fields` maps each parameter to its choices, or to the attributes of its text box.
export function filters(page, query, fields) {
  const controls = Object.entries(fields).map(([name, kind]) => {
    const onchange = ({ target }) => {
      const current = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1])); // `query` may be older
      if (target.reportValidity()) location.assign(href(page, { ...current, [name]: target.value, page: "" }));
    };
    const common = { name, onchange, "aria-label": name };
    if (!Array.isArray(kind)) return h("input", { ...common, ...kind, type: "search", value: query[name] });
    const options = [...new Set([...kind, query[name]])]
      .filter(Boolean)
      .map((each) => h("option", { value: each, selected: each === query[name] }, each));
    return h("select", common, new Option(`Any ${name}`, ""), options);
  });
  return h("div.filters", {}, controls);
}

// A box that was typed in no longer follows its attribute, so it is set when the address changes.
export function showFilters(query) {
  for (const control of document.querySelectorAll(".filters [name]")) control.value = query[control.name] ?? "";
}

// `choices` maps each label to the parameter's value.
export function segments(page, query, name, choices, chosen = query[name] ?? "") {
  const choice = ([label, value]) =>
    h("a", { href: href(page, { ...query, [name]: value, page: "" }), "aria-current": value === chosen }, label);
  return h("nav.segments", { "aria-label": `Choice of ${name}` }, Object.entries(choices).map(choice));
}

export function ownerPicker(page, query) {
  const mine = viewer.role !== "viewer" && { Mine: viewer.user };
  const other = query.user && query.user !== viewer.user && { [`${query.user}'s`]: query.user };
  return (mine || other) && segments(page, query, "user", { "Everyone's": "", ...mine, ...other });
}

export const spanOf = (query, otherwise) => (Object.hasOwn(SPANS, query.span) ? query.span : otherwise);

export const spanPicker = (page, query, chosen) =>
  segments(page, query, "span", Object.fromEntries(Object.keys(SPANS).map((span) => [span, span])), chosen);
