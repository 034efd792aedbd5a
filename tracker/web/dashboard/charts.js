import { h } from "./dom.js";
import { date, dateAndTime, rounded, sum, timeOfDay, toneOf } from "./format.js";

const DAY = 86400;

export const percent = (fraction) => `${(100 * Math.min(1, Math.max(0, fraction))).toFixed(2)}%`;

// A bar that is divided among `states` by their counts, and its legend. `linkTo` makes each entry of that a link.
export function stateBar(states, counts, linkTo) {
  const present = states.filter((state) => counts[state]);
  const part = (state) => h(`span.${toneOf(state)}`, { style: `flex-grow: ${counts[state]}` });
  const entry = (state) =>
    h(
      "span",
      { "data-key": state },
      linkTo(state, h(`i.${toneOf(state)}`), `${counts[state].toLocaleString()} ${state}`),
    );
  return [h("div.bar", {}, present.map(part)), h("div.legend", {}, present.map(entry))];
}

export function meter(title, fraction, text, tone = fraction > 0.9 ? "warn" : "active") {
  const fill = fraction > 0 && h(`span.${tone}`, { style: `width: ${percent(fraction)}` });
  return h("div.meter", {}, h("div.caption", {}, title, h("b", {}, text)), h("div.bar", {}, fill));
}

// One column for each bucket of time, in front of a pale one for each of `behind`. `label` writes a value of the scale.
export function columns({ title, headline, values, behind = [], tone, since, step, label, describe }) {
  const top = Math.ceil(Math.max(1, ...values, ...behind) - 1e-6);
  const fill = (kind, value) => value > 0 && h(kind, { style: `height: ${percent(value / top)}` });
  const column = (value, index) => {
    const hint = `${dateAndTime(since + index * step)}: ${describe(value, index)}`;
    return h(
      "div",
      { title: hint, "data-key": `column ${index}` },
      fill("span.behind", behind[index]),
      fill("span", value),
    );
  };
  const readout = h("output", { "data-draws-itself": true, ondraw: showChosen });
  const plot = [
    h("div.scale", {}, h("span", {}, label(top)), h("span", {}, "0")),
    h(
      `div.columns.${tone}`,
      { ...READING, "aria-label": `${title}: ${headline}. The arrow keys read its values.` },
      values.map(column),
    ),
    h("span"),
    axis(since, step * values.length, 2),
  ];
  return h("figure", {}, h("figcaption.caption", {}, title, h("b", {}, headline)), h("div.plot", {}, plot), readout);
}

// The arrow keys, or a tap, choose one of a plot's columns. The plot keeps that choice, and the readout shows it.
const READING = {
  role: "group",
  tabindex: 0,
  onfocus: ({ currentTarget: plot }) => choose(plot, plot.chosen ?? Infinity),
  onclick: ({ currentTarget: plot, target }) => choose(plot, [...plot.children].indexOf(target.closest("[title]"))),
  onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    choose(event.currentTarget, event.currentTarget.chosen + step);
  },
};

function choose(plot, index) {
  plot.chosen = Math.max(0, Math.min(plot.children.length - 1, index));
  showChosen(plot.closest("figure").querySelector("output"));
}

function showChosen(readout) {
  const plot = readout.closest("figure").querySelector(".columns");
  for (const [index, column] of [...plot.children].entries()) column.classList.toggle("chosen", index === plot.chosen);
  const text = plot.children[plot.chosen]?.title ?? "";
  if (readout.textContent !== text) readout.textContent = text;
}

// Devices in use, against those that were in service at the time.
export function useOverTime(title, { since, step }, { busy, in_service }) {
  return columns({
    title,
    headline: sum(in_service) ? `${Math.round((100 * sum(busy)) / sum(in_service))}% of those in service` : "none",
    values: busy,
    behind: in_service,
    tone: "active",
    since,
    step,
    label: rounded,
    describe: (value, index) => `${rounded(value)} of ${rounded(in_service[index])} busy`,
  });
}

export function axis(start, span, parts) {
  const format = span > 2 * DAY ? date : timeOfDay;
  const label = (_, index) => h("span", {}, index < parts ? format(start + (span * index) / parts) : "now");
  return h("div.axis", {}, Array.from({ length: parts + 1 }, label));
}
