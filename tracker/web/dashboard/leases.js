import { buttons, leaseActions } from "./actions.js";
import { get, knownKeys } from "./api.js";
import { filters, ownerPicker, pager, paging, TAG_FIELD } from "./controls.js";
import { h } from "./dom.js";
import { count, dateAndTime, duration, exactTime, leaseState } from "./format.js";
import {
  ago,
  badge,
  card,
  chips,
  facts,
  heading,
  href,
  idLink,
  muted,
  table,
  timer,
  userLink,
  when,
  workerLink,
} from "./widgets.js";

const STATES = ["current", "held", "past", "failed"];

// While its worker is out of touch, nobody knows whether a lease still runs.
function length(lease) {
  if (lease.ended) return duration(lease.age);
  if (lease.unconfirmed_since)
    return `at least ${duration(Math.max(0, Math.floor(lease.unconfirmed_since - lease.started)))}`;
  return timer(lease.started);
}

function attached(lease) {
  if (!lease.held || lease.ended) return null;
  return lease.unconfirmed_since ? "not known" : lease.attached.join(", ") || "nobody";
}

// Its own end, or a drain's deadline if that is earlier.
function end({ ended, until, drain_deadline }, format) {
  const moment = Math.min(until ?? Infinity, drain_deadline ?? Infinity);
  if (ended || moment === Infinity) return null;
  return [format(moment), " ", muted("(in ", timer(moment, -1), moment === drain_deadline && ", by a drain", ")")];
}

const ending = (lease) => lease.ending && `it is to end: ${lease.ending}`;

const workersOf = (lease) => [lease.worker, ...lease.parts].map((name) => h("p", {}, workerLink(name)));

const partOf = (lease) => lease.part_of && ["a part of ", idLink("leases", lease.part_of)];

export function holder(lease) {
  const until = end(lease, dateAndTime);
  const about = [
    ["for ", length(lease)],
    until && ["until ", until],
    attached(lease) && `attached: ${attached(lease)}`,
    partOf(lease),
    lease.parts.length > 0 && `with ${lease.parts.join(", ")}`,
    ending(lease),
  ];
  return [
    h("a.name", { href: href(["leases", lease.id]), "data-key": lease.id }, lease.user),
    " ",
    lease.unconfirmed_since && [badge("unconfirmed"), " "],
    muted(about.filter(Boolean).map((each, index) => [index > 0 && ", ", each])),
  ];
}

export function environment(resolved) {
  if (!resolved) return null;
  const summary = h("summary", {}, `Python ${resolved.python} with ${count(resolved.packages.length, "package")}`);
  return h("details", {}, summary, h("pre", {}, resolved.packages.join("\n")));
}

export function leaseTable(items, overrides = {}, whenEmpty = "None yet.") {
  const columns = {
    Lease: (each) => idLink("leases", each.id),
    State: (each) => badge(leaseState(each)),
    Worker: workersOf,
    User: (each) => userLink("leases", each.user),
    Tags: (each) => chips(each.tags, "leases"),
    Started: (each) => ago(each.started),
    Length: length,
    Ends: (each) => end(each, dateAndTime),
    Detail: (each) => ending(each) || each.failure || (each.outcome !== "released" && each.detail) || partOf(each),
    "": (each) => buttons(leaseActions(each)),
  };
  return table(items, { ...columns, ...overrides }, whenEmpty);
}

export async function leases(query) {
  const { key, worker, user, state, tag, search } = query;
  const filter = { key, worker, user, state, tag, search };
  const [keys, page] = await Promise.all([knownKeys(), get("leases", { ...filter, ...paging(query) })]);
  const fields = { key: keys, state: STATES, search: { placeholder: "Search" }, tag: TAG_FIELD };
  const none = Object.values(filter).some(Boolean) ? "No lease matches." : "Nobody has leased a device yet.";
  return [
    heading(worker ? `Leases on ${worker}` : "Leases", ownerPicker("leases", query), filters("leases", query, fields)),
    card("", "", leaseTable(page.items, {}, none)),
    pager("leases", query, page),
  ];
}

export async function lease(_, id) {
  const found = await get(["leases", id]);
  const about = facts({
    [found.parts.length ? "Workers" : "Worker"]: workersOf(found),
    "Runs on": found.runs_on !== found.worker && workerLink(found.runs_on),
    "Part of": found.part_of && idLink("leases", found.part_of),
    Key: found.key,
    User: userLink("leases", found.user),
    Tags: chips(found.tags, "leases"),
    Waited: duration(found.waited),
    Started: when(found.started),
    Length: length(found),
    Ends: end(found, exactTime),
    Ended: when(found.ended),
    "Last confirmed": when(found.unconfirmed_since),
    Attached: attached(found),
    "Shared with": found.shared_with.join(", "),
    Environment: environment(found.environment),
    Outcome: [found.outcome, found.detail].filter(Boolean).join(": "),
    Failure: found.failure !== found.detail && found.failure,
  });
  const notes = [found.unconfirmed_since && !found.ended && "its worker is out of touch", ending(found)].filter(
    Boolean,
  );
  return [
    heading([`Lease ${id} `, badge(leaseState(found))], buttons(leaseActions(found))),
    notes.length > 0 && h("div.card.callout", {}, notes.join("; ")),
    card("", "", about),
  ];
}
