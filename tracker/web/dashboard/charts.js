import { now } from "./api.js";
import { h } from "./dom.js";
import { clock, duration, toneOf } from "./format.js";

export const STATES = ["free", "busy", "preparing", "cooling", "quarantined", "drained", "offline"];

const percent = (fraction) => `${(100 * Math.min(1, Math.max(0, fraction))).toFixed(2)}%`;

export function stateBar(counts) {
  const part = (state) =>
    h(`span.${toneOf(state)}`, { style: `flex-grow: ${counts[state]}`, title: `${counts[state]} ${state}` });
  return h("div.bar", {}, STATES.filter((state) => counts[state]).map(part));
}

export function meter(title, fraction, text) {
  const fill = h(`span.${fraction > 0.9 ? "warn" : "active"}`, { style: `width: ${percent(fraction)}` });
  return h("div.meter", {}, h("div.caption", {}, title, h("b", {}, text)), h("div.bar", {}, fill));
}

// One column for each bucket of time. `top` is the value at full height.
export function columns({ title, headline, values, top, tone, start, step, describe }) {
  const span = step * values.length;
  const column = (value, index) => {
    const fill = value > 0 && h("span", { style: `height: ${percent(value / top)}` });
    return h("div", { title: `${clock(start + index * step, span)}: ${describe(value)}` }, fill);
  };
  return h(
    "figure",
    {},
    h("figcaption.caption", {}, title, h("b", {}, headline)),
    h(`div.columns.${tone}`, { role: "img", "aria-label": `${title}: ${headline}` }, values.map(column)),
    axis(start, span, 2),
  );
}

export function axis(start, span, parts) {
  const label = (_, index) => h("span", {}, index < parts ? clock(start + (span * index) / parts, span) : "now");
  return h("div.axis", {}, Array.from({ length: parts + 1 }, label));
}

export function lane(leases, start, span) {
  const block = (lease) => {
    const [from, to] = [Math.max(start, lease.started), lease.ended ?? lease.unconfirmed_since ?? now()];
    const outcome = lease.outcome ?? (lease.unconfirmed_since ? "unconfirmed" : "running");
    const title = `${lease.user}, ${clock(lease.started)}, for ${duration(to - lease.started)}: ${lease.detail || outcome}`;
    const style = `left: ${percent((from - start) / span)}; width: ${percent((to - from) / span)}`;
    return h(`span.${toneOf(outcome)}`, { style, title }, (to - from) / span > 0.06 && lease.user);
  };
  return h("div.lane", {}, leases.toReversed().map(block));
}

export function legend() {
  const meanings = {
    active: "held now",
    good: "ended well",
    warn: "timed out, revoked or abandoned",
    bad: "crashed or lost",
    quiet: "other",
  };
  return h(
    "div.legend",
    {},
    Object.entries(meanings).map(([tone, meaning]) => h("span", {}, h(`i.${tone}`), meaning)),
  );
}
