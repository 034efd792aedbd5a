import { revoke } from "./actions.js";
import { atMostEvery, get, now } from "./api.js";
import { columns, STATES, stateBar } from "./charts.js";
import { h } from "./dom.js";
import { count, duration, since, toneOf } from "./format.js";
import { queueTable } from "./queue.js";
import {
  badge,
  card,
  heading,
  href,
  link,
  muted,
  pager,
  paging,
  SPANS,
  spanOf,
  spanPicker,
  table,
  workerLink,
} from "./widgets.js";

const SICK = ["quarantined", "offline", "cooling", "drained"];
const BUCKETS = 60;
const KEYS_PER_PAGE = 12;
const ROWS = 6;

export async function overview(query) {
  const span = spanOf(query, "24h");
  const [summary, sick, busy, queue, usage] = await Promise.all([
    get("summary", { limit: 0 }),
    get("workers", { state: SICK, limit: ROWS }),
    get("workers", { state: "busy", limit: ROWS }),
    get("requests", { limit: ROWS }),
    atMostEvery(SPANS[span] > 3600 ? 20 : 5, `usage ${span}`, () =>
      get("usage", { since: now() - SPANS[span], buckets: BUCKETS }),
    ),
  ]);
  const keys = Object.entries(summary.keys);
  const sum = (name) => keys.reduce((total, [, counts]) => total + counts[name], 0);
  const { offset } = paging(query, KEYS_PER_PAGE);
  const shown = keys.slice(offset, offset + KEYS_PER_PAGE);
  const all = (page, filter, { total }) => total > ROWS && link(page, filter, `All ${total.toLocaleString()}`);
  const holders = {
    Worker: (each) => workerLink(each.name),
    Holder: (each) => each.lease?.user,
    For: (each) => each.lease && since(each.lease.started),
    "": (each) => each.lease && revoke(each.lease),
  };
  const ailments = {
    Worker: (each) => workerLink(each.name),
    State: (each) => badge(each.state),
    Why: (each) => each.reason,
  };
  return () => {
    const waiting = card("Waiting", all("queue", {}, queue), queueTable(queue.items));
    if (!sum("total")) return [firstWorker(), queue.total > 0 && waiting];
    return [
      heading("Overview", spanPicker("", query, span)),
      h(
        "div.tiles",
        {},
        tile(sum("free"), `free of ${sum("total").toLocaleString()}`, "good", href("workers", { state: "free" })),
        tile(sum("busy"), "in use", "active", href("workers", { state: "busy" })),
        tile(queue.total, "waiting", "warn", href("queue")),
        tile(sick.total, "out of service", "bad", href("workers", { state: SICK.join() })),
      ),
      h(
        "div.keys",
        {},
        shown.map(([key, counts]) => keyCard(key, counts, usage)),
      ),
      pager("", query, { total: keys.length, offset, items: shown }, KEYS_PER_PAGE),
      h(
        "div.pair",
        {},
        card("In use", all("workers", { state: "busy" }, busy), table(busy.items, holders, "Nobody holds a device.")),
        card(
          "Out of service",
          all("workers", { state: SICK.join() }, sick),
          table(sick.items, ailments, "Every worker is well."),
        ),
      ),
      waiting,
    ];
  };
}

export function firstWorker() {
  const address = new URL(".", location).href.replace(/\/$/, "");
  return h(
    "section.card.welcome",
    {},
    h("h1", {}, "No workers yet"),
    h("p", {}, "Make a token for your devices:"),
    h("pre", {}, "fleetrpc token create devices --role worker > worker.token"),
    h("p", {}, "Copy that file to a device, and start a worker there. It appears here at once."),
    h("pre", {}, `fleetrpc worker --tracker ${address} --token-file worker.token --key my-board`),
  );
}

const tile = (number, meaning, tone, target) =>
  h(`a.card.tile.${number ? tone : "quiet"}`, { href: target }, h("b", {}, number.toLocaleString()), meaning);

function keyCard(key, counts, usage) {
  const nothing = Array(BUCKETS).fill(0);
  const series = Object.hasOwn(usage.keys, key)
    ? usage.keys[key]
    : { busy: nothing, leases: nothing, mean_wait: nothing };
  const total = (values) => values.reduce((sum, value) => sum + value, 0);
  const [leases, capacity] = [total(series.leases), Math.max(1, counts.total, ...series.busy)];
  const meanWait = total(series.mean_wait.map((wait, index) => wait * series.leases[index])) / leases;
  const time = { start: usage.since, step: usage.step };
  const tally = (state) =>
    counts[state] > 0 &&
    link("workers", { key, state }, h(`i.${toneOf(state)}`), `${counts[state].toLocaleString()} ${state}`);
  return card(
    link("timeline", { key }, key),
    counts.pending
      ? link("queue", { key }, h("span.badge.warn", {}, `${counts.pending.toLocaleString()} waiting`))
      : muted(count(counts.total, "worker")),
    stateBar(counts),
    h("div.legend", {}, counts.total ? STATES.map(tally) : "No worker has this key."),
    columns({
      ...time,
      title: "Use",
      headline: `${Math.round((100 * total(series.busy)) / BUCKETS / capacity)}%, ${count(leases, "lease")}`,
      values: series.busy,
      top: capacity,
      tone: "active",
      describe: (value) => `${value.toFixed(1)} of ${counts.total} busy`,
    }),
    columns({
      ...time,
      title: "Waiting time",
      headline: leases ? `mean ${duration(meanWait)}` : "none",
      values: series.mean_wait,
      top: Math.max(1, ...series.mean_wait),
      tone: "warn",
      describe: (value) => `mean ${duration(value)}`,
    }),
  );
}
