import { workerActions } from "./actions.js";
import { get, now } from "./api.js";
import { axis, lane, legend, meter, STATES } from "./charts.js";
import { h } from "./dom.js";
import { ago, clock, duration, FAILURES, since, size } from "./format.js";
import { firstWorker } from "./overview.js";
import {
  badge,
  card,
  chips,
  empty,
  facts,
  filters,
  heading,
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

const LANES = 25;
const MOST_LEASES = 1000;

const findWorkers = (query, rows) =>
  get("workers", {
    key: query.key,
    state: query.state?.split(","),
    search: query.search,
    user: query.user,
    tag: query.tag,
    ...paging(query, rows),
  });

function note(worker) {
  const reason = worker.lease && worker.drain ? `draining: ${worker.drain.reason}` : worker.reason;
  const warnings = worker.state === "offline" ? [] : worker.telemetry.warnings;
  return [...new Set([reason, warnings].flat())].filter(Boolean).join("; ");
}

function holding(lease) {
  const end = lease.until && `until ${clock(lease.until, 2 * (lease.until - now()))}`;
  const attached = lease.held && `attached: ${lease.attached.join(", ") || "nobody"}`;
  return [`for ${since(lease.started)}`, end, attached].filter(Boolean).join(", ");
}

export async function workers(query) {
  const [summary, page] = await Promise.all([get("summary", { limit: 0 }), findWorkers(query)]);
  const reading = (name, unit, digits) => (each) =>
    each.state !== "offline" && each.telemetry[name]?.toFixed?.(digits).concat(unit);
  const columns = {
    Worker: (each) => workerLink(each.name),
    Key: (each) => each.key,
    State: (each) => badge(each.state),
    Holder: (each) => each.lease && [each.lease.user, " ", muted(holding(each.lease))],
    Tags: (each) => Object.keys(each.lease?.tags ?? {}).length > 0 && chips(each.lease.tags),
    Load: reading("load", "", 1),
    Heat: reading("temperature", " °C", 0),
    Labels: (each) => Object.keys(each.labels).length > 0 && chips(each.labels),
    Note: note,
    "": workerActions,
  };
  if (!Object.values(summary.keys).some((counts) => counts.total)) return firstWorker;
  return () => [
    heading(
      "Workers",
      filters("workers", query, { key: Object.keys(summary.keys), state: STATES, search: "Name", user: "Holder" }),
    ),
    card("", "", table(page.items, columns, "No worker matches.")),
    pager("workers", query, page),
  ];
}

export async function timeline(query) {
  const span = spanOf(query, "1h");
  const [summary, page] = await Promise.all([get("summary", { limit: 0 }), findWorkers(query, LANES)]);
  const histories = await Promise.all(page.items.map((each) => recentLeases(each.name, span)));
  return () => [
    heading(
      "Timeline",
      filters("timeline", query, { key: Object.keys(summary.keys), search: "Name" }),
      spanPicker("timeline", query, span),
    ),
    card(
      "",
      "",
      page.items.length
        ? lanes(
            page.items.map((each) => workerLink(each.name)),
            histories,
            span,
          )
        : empty("No worker matches."),
    ),
    pager("timeline", query, page, LANES),
  ];
}

export async function worker(query, name) {
  const span = spanOf(query, "1h");
  const [found, history, failures, past] = await Promise.all([
    get(["workers", name]),
    recentLeases(name, span),
    get("leases", { worker: name, outcome: FAILURES, limit: 10 }),
    get("leases", { worker: name, state: "past", limit: 10 }),
  ]);
  const columns = {
    Ended: (each) => ago(each.ended),
    User: (each) => each.user,
    Tags: (each) => Object.keys(each.tags).length > 0 && chips(each.tags),
    Waited: (each) => duration(each.waited),
    Held: (each) => duration(each.age),
    Outcome: (each) => badge(each.outcome),
    Detail: (each) => each.detail,
  };
  return () => [
    heading([name, " ", badge(found.state)], workerActions(found)),
    note(found) && h("p.card.callout", {}, note(found), found.drain && muted(` (drained by ${found.drain.by})`)),
    h(
      "div.pair",
      {},
      card("About", "", about(found)),
      card("Readings", muted(ago(found.last_seen)), readings(found.telemetry)),
    ),
    card("Leases", spanPicker(["workers", name], query, span), lanes([], [history], span)),
    card("Recent failures", "", table(failures.items, columns, "None.")),
    card("Recent leases", "", table(past.items, columns, "None yet.")),
  ];
}

const recentLeases = (name, span) => get("leases", { worker: name, since: now() - SPANS[span], limit: MOST_LEASES });

function lanes(names, histories, span) {
  const start = now() - SPANS[span];
  const rows = histories.map(({ items }, index) => [names[index], lane(items, start, SPANS[span])]);
  return [
    h(
      names.length ? "div.lanes.named" : "div.lanes",
      {},
      rows,
      names.length > 0 && h("span"),
      axis(start, SPANS[span], 4),
    ),
    legend(),
    histories.some(({ total }) => total > MOST_LEASES) &&
      muted(`Only a worker's latest ${MOST_LEASES} leases are drawn.`),
  ];
}

function about(found) {
  const targets = Object.entries(found.targets).map(([device, target]) => [
    device,
    h("code", {}, JSON.stringify(target)),
  ]);
  return facts({
    Key: link("workers", { key: found.key }, found.key),
    Holder: found.lease && `${found.lease.user}, ${holding(found.lease)}`,
    Lease: found.lease?.id,
    "Shared with": found.lease?.shared_with.join(", "),
    Labels: Object.keys(found.labels).length > 0 && chips(found.labels),
    Address: found.addresses.join(", ") || "through the tracker",
    Joined: found.joined && ago(found.joined),
    Speaks: found.protocols.join(", "),
    Versions: Object.entries(found.versions)
      .map((pair) => pair.join(" "))
      .join(", "),
    ...Object.fromEntries(targets.map(([device, target]) => [`Target ${device}`, target])),
  });
}

function readings(telemetry) {
  const share = (title, used, total) => total > 0 && meter(title, used / total, `${size(used)} of ${size(total)}`);
  const heat = (title, degrees) => Number.isFinite(degrees) && meter(title, degrees / 100, `${degrees.toFixed(0)} °C`);
  const gpu = (each, index) => [
    Number.isFinite(each.use) && meter(`GPU ${index}`, each.use / 100, `${each.use}%`),
    share("GPU memory", each.memory_used, each.memory_total),
    heat("GPU temperature", each.temperature),
  ];
  const meters = [
    Number.isFinite(telemetry.load) &&
      meter("Load", telemetry.load / telemetry.cpus, `${telemetry.load.toFixed(1)} on ${telemetry.cpus} CPUs`),
    share("Memory", telemetry.memory_used, telemetry.memory_total),
    share("Disk", telemetry.disk_used, telemetry.disk_total),
    heat("Temperature", telemetry.temperature),
    telemetry.gpus?.map?.(gpu),
  ];
  return meters.some(Boolean) ? meters : empty("It has reported none.");
}
