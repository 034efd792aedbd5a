import { workerActions } from "./actions.js";
import { get, viewer } from "./api.js";
import { meter } from "./charts.js";
import { pager, paging, spanOf, spanPicker } from "./controls.js";
import { h } from "./dom.js";
import { command, exactTime, leaseState, size } from "./format.js";
import { holder, leaseTable } from "./leases.js";
import { lanes, recentLeases } from "./timeline.js";
import {
  ago,
  badge,
  card,
  chips,
  commandLine,
  empty,
  facts,
  heading,
  idLink,
  link,
  muted,
  table,
  trackerAddress,
  workerLink,
} from "./widgets.js";
import { notes } from "./workers.js";

const ROWS = 10;

export async function worker(query, name) {
  const span = spanOf(query, "1h");
  const [found, drawn, failed, past, latestStates, states] = await Promise.all([
    get(["workers", name]),
    recentLeases(name, span),
    get("leases", { worker: name, state: "failed", limit: ROWS }),
    get("leases", { worker: name, state: "past", limit: ROWS }),
    get("worker-states", { worker: name }),
    get("worker-states", { worker: name, ...paging(query, ROWS) }),
  ]);
  const stateColumns = {
    Since: (each) => exactTime(each.at),
    State: (each) => badge(each.state),
    Why: (each) => each.reason,
    "Drained by": (each) => each.drain,
  };
  const readingsCard = card(
    "Readings",
    muted("heard from ", ago(found.last_seen)),
    found.state === "offline" ? empty("They are not known while it is offline.") : readings(found.telemetry),
  );
  const statePager = pager(["workers", name], query, states, ROWS);
  return [
    heading([name, " ", badge(found.state)], workerActions(found)),
    notes(found) && h("div.card.callout", {}, notes(found)),
    h("div.pair", {}, card("About", "", about(found), shellCommand(found)), readingsCard),
    card("Leases", spanPicker(["workers", name], query, span), lanes([], [drawn], span)),
    card("Recent failures", "", failures(failed.items, latestStates.items)),
    card("Recent leases", link("leases", { worker: name }, "All"), leaseTable(past.items, { Worker: () => "" })),
    card("History of states", "", table(states.items, stateColumns, "None is recorded."), statePager),
  ];
}

// A failed check is no lease, so it is found among the states. A drain hides the state but keeps the reason.
function failures(leases, states) {
  const isFault = (each) => each.state === "quarantined" || (each.state === "drained" && each.reason);
  const faults = states.filter((each, index) => isFault(each) && !isFault(states[index + 1] ?? {}));
  const all = [
    ...leases.map((each) => ({ ...each, at: each.ended, what: leaseState(each), why: each.failure || each.detail })),
    ...faults.map((each) => ({ at: each.at, what: "quarantined", why: each.reason })),
  ];
  const columns = {
    When: (each) => ago(each.at),
    What: (each) => badge(each.what),
    Lease: (each) => each.id && idLink("leases", each.id),
    User: (each) => each.user,
    Why: (each) => each.why,
  };
  return table(all.sort((one, other) => other.at - one.at).slice(0, ROWS), columns, "None.");
}

function about(found) {
  const targets = Object.entries(found.targets).map(([device, target]) => [
    `Target ${device}`,
    h("code", {}, JSON.stringify(target)),
  ]);
  const versions = Object.entries(found.versions).map((pair) => pair.join(" "));
  return facts({
    Key: link("workers", { key: found.key }, found.key),
    Holder: found.lease && holder(found.lease),
    Companion: found.companion && workerLink(found.companion),
    Labels: chips(found.labels),
    Address: found.addresses.join(", ") || "through the tracker",
    Joined: ago(found.joined),
    Speaks: found.protocols.join(", "),
    Versions: versions.join(", "),
    ...Object.fromEntries(targets),
  });
}

function shellCommand({ name, state, lease, features }) {
  if (!features.includes("streams")) return null;
  const mayAttach = lease?.held && [lease.user, ...lease.shared_with].includes(viewer.user);
  const force = viewer.role === "admin" && ["drained", "quarantined"].includes(state) ? ["--force"] : [];
  const flags = mayAttach ? ["--lease", lease.id] : ["--name", name, ...force];
  const line = command(["fleetrpc", "shell", "--tracker", trackerAddress(), ...flags]);
  return [muted("To open a shell on it:"), commandLine(line)];
}

function readings(telemetry) {
  const share = (title, used, total) => total > 0 && meter(title, used / total, `${size(used)} of ${size(total)}`);
  const heat = (title, degrees) => Number.isFinite(degrees) && meter(title, degrees / 100, `${degrees.toFixed(0)} °C`);
  const gpu = (each, index) => [
    h("h3", {}, `GPU ${index}`),
    Number.isFinite(each.use) && meter("Use", each.use / 100, `${each.use}%`),
    share("Memory", each.memory_used, each.memory_total),
    heat("Temperature", each.temperature),
    facts({
      Clock: each.clock_mhz && `${each.clock_mhz} MHz${each.throttled ? ", slowed down for power or heat" : ""}`,
      Processes: each.processes?.toString(),
    }),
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
