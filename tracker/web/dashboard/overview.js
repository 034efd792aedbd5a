import { buttons, leaseActions } from "./actions.js";
import { get, now, sparingly } from "./api.js";
import { columns, stateBar, useOverTime } from "./charts.js";
import { pager, paging, SPANS, spanOf, spanPicker } from "./controls.js";
import { h } from "./dom.js";
import { count, duration, sum } from "./format.js";
import { holder } from "./leases.js";
import { queueTable } from "./queue.js";
import { badge, card, heading, href, link, muted, table, workerLink } from "./widgets.js";
import { firstWorker, notes, STATES } from "./workers.js";

const OUT_OF_SERVICE = ["quarantined", "offline", "cooling", "drained"];
const BUCKETS = 60;
const KEYS_PER_PAGE = 12;
const ROWS = 6;

export async function overview(query) {
  const span = spanOf(query, "24h");
  const [summary, out, leases, queue, usage] = await Promise.all([
    get("summary", { limit: 0 }),
    get("workers", { state: OUT_OF_SERVICE, limit: ROWS }),
    get("leases", { state: "current", limit: ROWS }),
    get("requests", { limit: ROWS }),
    sparingly(SPANS[span] > 3600 ? 20 : 5, `usage ${span}`, () =>
      get("usage", { since: now() - SPANS[span], buckets: BUCKETS }),
    ),
  ]);
  const keys = Object.entries(summary.keys);
  const total = (name) => sum(keys.map(([, counts]) => counts[name]));
  const all = (page, filter, list) => list.total > ROWS && link(page, filter, `All ${list.total.toLocaleString()}`);
  const waiting = card("Waiting", all("queue", {}, queue), queueTable(queue.items, "Nobody is waiting."));
  if (!total("total")) return [firstWorker(), queue.total > 0 && waiting];

  const outOnes = { state: OUT_OF_SERVICE.join() };
  const tiles = [
    tile(total("free"), `free of ${total("total").toLocaleString()}`, "good", href("workers", { state: "free" })),
    tile(total("busy"), "in use", "active", href("workers", { state: "busy" })),
    tile(queue.total, "waiting", "warn", href("queue")),
    tile(out.total, "out of service", "bad", href("workers", outOnes)),
  ];
  const { offset } = paging(query, KEYS_PER_PAGE);
  const keyCards = keys.slice(offset, offset + KEYS_PER_PAGE).map(([key, counts]) => keyCard(key, counts, usage));
  const lists = [
    card("In use", all("leases", { state: "current" }, leases), table(leases.items, HOLDERS, "Nobody holds a device.")),
    card("Out of service", all("workers", outOnes, out), table(out.items, FAULTS, "Every worker is in service.")),
  ];
  return [
    heading("Overview", spanPicker("", query, span)),
    h("div.tiles", {}, tiles),
    h("div.keys", {}, keyCards),
    pager("", query, { total: keys.length, offset, items: keyCards }, KEYS_PER_PAGE),
    h("div.pair", {}, lists),
    waiting,
  ];
}

const HOLDERS = {
  Worker: (lease) => workerLink(lease.worker),
  Holder: holder,
  "": (lease) => buttons(leaseActions(lease)),
};

const FAULTS = { Worker: (each) => workerLink(each.name), State: (each) => badge(each.state), Why: notes };

const tile = (number, meaning, tone, target) =>
  h(`a.card.tile.${number ? tone : "quiet"}`, { href: target }, h("b", {}, number.toLocaleString()), meaning);

function keyCard(key, counts, usage) {
  const nothing = Array(BUCKETS).fill(0);
  const series = Object.hasOwn(usage.keys, key)
    ? usage.keys[key]
    : { busy: nothing, in_service: nothing, leases: nothing, mean_wait: nothing };
  const leases = sum(series.leases);
  const meanWait = sum(series.mean_wait.map((wait, index) => wait * series.leases[index])) / leases;
  return card(
    link("timeline", { key }, key),
    counts.pending
      ? link("queue", { key }, h("span.badge.warn", {}, `${counts.pending.toLocaleString()} waiting`))
      : muted(count(counts.total, "worker")),
    counts.total
      ? stateBar(STATES, counts, (state, ...content) => link("workers", { key, state }, content))
      : muted("No worker has this key."),
    useOverTime("Devices in use", usage, series),
    columns({
      title: "Waiting time",
      headline: leases ? `mean ${duration(meanWait)}, ${count(leases, "lease")}` : "no leases",
      values: series.mean_wait,
      tone: "warn",
      since: usage.since,
      step: usage.step,
      label: duration,
      describe: (value) => `mean ${duration(value)}`,
    }),
  );
}
