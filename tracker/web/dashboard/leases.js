import { buttons, leaseActions } from "./actions.js";
import { get, knownKeys } from "./api.js";
import { filters, ownerPicker, pager, paging, TAG_FIELD } from "./controls.js";
import { dateAndTime, duration, exactTime, leaseState } from "./format.js";
import {
  ago,
  badge,
  card,
  chips,
  facts,
  heading,
  idLink,
  link,
  muted,
  table,
  timer,
  userLink,
  when,
  workerLink,
} from "./widgets.js";

const STATES = ["current", "held", "past", "failed"];

const length = (lease) => (lease.ended ? duration(lease.age) : timer(lease.started));

const attached = (lease) => lease.held && !lease.ended && (lease.attached.join(", ") || "nobody");

const end = (lease, format) =>
  lease.until && !lease.ended && [format(lease.until), " ", muted("(in ", timer(lease.until, -1), ")")];

export function holder(lease) {
  const until = lease.until && `, until ${dateAndTime(lease.until)}`;
  const about = muted("for ", length(lease), until, lease.held && `, attached: ${attached(lease)}`);
  return [link(["leases", lease.id], {}, lease.user), " ", about];
}

export function leaseTable(items, overrides = {}, whenEmpty = "None yet.") {
  const columns = {
    Lease: (each) => idLink("leases", each.id),
    State: (each) => badge(leaseState(each)),
    Worker: (each) => workerLink(each.worker),
    User: (each) => userLink("leases", each.user),
    Tags: (each) => chips(each.tags, "leases"),
    Started: (each) => ago(each.started),
    Length: length,
    Ends: (each) => end(each, dateAndTime),
    Detail: (each) => each.failure || (each.outcome !== "released" && each.detail),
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
    Worker: workerLink(found.worker),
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
    Outcome: [found.outcome, found.detail].filter(Boolean).join(": "),
    Failure: found.failure !== found.detail && found.failure,
  });
  return [heading([`Lease ${id} `, badge(leaseState(found))], buttons(leaseActions(found))), card("", "", about)];
}
