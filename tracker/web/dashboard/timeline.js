import { get, knownKeys, now } from "./api.js";
import { axis, percent } from "./charts.js";
import { filters, pager, SPANS, spanOf, spanPicker } from "./controls.js";
import { h } from "./dom.js";
import { dateAndTime, duration, leaseState, toneOf } from "./format.js";
import { card, empty, heading, href, muted, workerLink } from "./widgets.js";
import { findWorkers } from "./workers.js";

const LANES = 25;
const MOST_LEASES = 1000;
const MEANINGS = {
  active: "in use now",
  good: "ended well",
  warn: "timed out, revoked or abandoned",
  bad: "failed, crashed or lost",
  quiet: "other",
};

export async function timeline(query) {
  const span = spanOf(query, "1h");
  const [keys, page] = await Promise.all([knownKeys(), findWorkers(query, LANES)]);
  const names = page.items.map((each) => each.name);
  const histories = await Promise.all(names.map((name) => recentLeases(name, span)));
  const controls = filters("timeline", query, { key: keys, search: { placeholder: "Name" } });
  return [
    heading("Timeline", controls, spanPicker("timeline", query, span)),
    card("", "", names.length ? lanes(names.map(workerLink), histories, span) : empty("No worker matches.")),
    pager("timeline", query, page, LANES),
  ];
}

export const recentLeases = (name, span) =>
  get("leases", { worker: name, since: now() - SPANS[span], limit: MOST_LEASES });

export function lanes(names, histories, span) {
  const start = now() - SPANS[span];
  const rows = histories.map(({ items }, index) => [
    names[index],
    lane(names[index]?.textContent, items, start, SPANS[span]),
  ]);
  const scale = [names.length > 0 && h("span"), axis(start, SPANS[span], 4)];
  const legend = Object.entries(MEANINGS).map(([tone, meaning]) => h("span", {}, h(`i.${tone}`), meaning));
  return [
    h(names.length ? "div.lanes.named" : "div.lanes", {}, rows, scale),
    h("div.legend", {}, legend),
    histories.some(({ total }) => total > MOST_LEASES) &&
      muted(`Only a worker's latest ${MOST_LEASES.toLocaleString()} leases are drawn.`),
  ];
}

function lane(key, leases, start, span) {
  const block = (lease) => {
    const [from, to] = [Math.max(start, lease.started), lease.ended ?? lease.unconfirmed_since ?? now()];
    const state = leaseState(lease);
    const attributes = {
      href: href(["leases", lease.id]),
      "data-key": lease.id,
      title: `${lease.user}, ${dateAndTime(lease.started)}, for ${duration(to - lease.started)}: ${state}`,
      style: `right: ${percent(1 - (to - start) / span)}; width: ${percent((to - from) / span)}`,
    };
    return h(`a.${toneOf(state)}`, attributes, (to - from) / span > 0.06 && lease.user);
  };
  return h("div.lane", { "data-key": key }, leases.toReversed().map(block));
}
