// What admins and owners can do to leases, jobs and workers.

import { get, getAll, pathOf, send, viewer } from "./api.js";
import { action, field, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { endingsOfJobs, endingsOfLease, endingsOfPart, tally } from "./endings.js";
import { count } from "./format.js";
import { href } from "./widgets.js";

export const UNFINISHED = ["queued", "running"];

export const owns = (owner) => viewer.role === "admin" || (viewer.role === "user" && viewer.name === owner);

export function buttons(...candidates) {
  const present = candidates.flat().filter(Boolean);
  return present.length > 0 && h("span.buttons", {}, present);
}

const post = (parts, body) => send("POST", pathOf(parts), { body });

// What will end does not depend on it, so the dialog need not hear of each key.
const reasonField = () => field("Reason, for others to see", "reason", { oninput: (event) => event.stopPropagation() });

export function leaseActions(lease) {
  if (!lease || lease.ended || lease.ending || !owns(lease.user)) return [];
  const which = `${lease.user}'s lease on ${lease.worker}`;
  const common = { subject: lease.id, endings: () => endingsOfLease(lease.id) };
  const end = async (verb, body) => {
    const { ended, worker, unconfirmed_since, warning } = await post(["leases", lease.id, verb], body);
    if (warning) tell("The order holds, but is not stored", warning);
    else if (unconfirmed_since && !ended)
      tell("The order is stored", `${worker} is out of touch. It ends the lease as soon as it is back.`);
  };
  const extend = {
    label: "Extend",
    subject: lease.id,
    question: `Extend ${which}?`,
    fields: () => field("Minutes", "minutes", { type: "number", min: 1, value: 60, required: true }),
    act: ({ minutes }) => post(["leases", lease.id, "extend"], { seconds: 60 * minutes }),
  };
  const release = {
    label: "Release",
    question: `Give ${lease.worker} back, and delete the lease's files?`,
    act: () => end("release", { user: viewer.user }),
  };
  const revoke = {
    label: "Revoke",
    question: `End ${which} now?`,
    fields: reasonField,
    act: (values) => end("revoke", values),
  };
  const isOwnHeldLease = lease.held && lease.user === viewer.user;
  return [lease.until && action(extend), action({ ...common, ...(isOwnHeldLease ? release : revoke) })];
}

export function cancel(job) {
  if (job.result || !owns(job.user)) return null;
  return action({
    label: "Cancel job",
    question: `Cancel job ${job.id}?`,
    endings: async () => endingsOfJobs([await get(["jobs", job.id])].filter((latest) => !latest.result)),
    async act() {
      const { state } = await post(["jobs", job.id, "cancel"]);
      if (state !== "cancelled") tell("Nothing was cancelled", `Job ${job.id} had already ${state}.`);
    },
  });
}

export function retry(job) {
  if (!["failed", "cancelled"].includes(job.state) || !owns(job.user)) return null;
  return action({
    label: "Retry job",
    question: `Run job ${job.id} again?`,
    act: () => post(["jobs", job.id, "retry"]),
  });
}

// Cancels the unfinished jobs that `filter` finds when the dialog opens, if they are still in its state.
export function cancelAll(filter) {
  if (viewer.role === "viewer") return null;
  const state = filter.state || UNFINISHED;
  const idsIn = (shown) => shown.filter(({ id, isFollower }) => id && !isFollower).map(({ id }) => id);
  return action({
    label: "Cancel all",
    question: `Cancel the ${filter.state || "unfinished"} jobs in this list?`,
    async endings(_, shown) {
      const chosen = shown && new Set(idsIn(shown));
      const listed = (await getAll("jobs", { ...filter, state })).filter(({ id }) => !chosen || chosen.has(id));
      const own = listed.filter((job) => owns(job.user));
      const others = listed.length - own.length;
      const left = others ? ` That leaves ${count(others, "job")} of other users.` : "";
      return [{ text: tally(own) + left }, ...(await endingsOfJobs(own))];
    },
    async act(_, shown) {
      const ids = idsIn(shown ?? []);
      const { cancelled } = await send("POST", pathOf(["jobs", "cancel"], { state }), { body: { ids } });
      const changed = `The other ${(ids.length - cancelled).toLocaleString()} had begun or ended meanwhile.`;
      tell(`Cancelled ${count(cancelled, "job")}`, cancelled < ids.length ? changed : "That is all that were listed.");
    },
  });
}

export function workerActions(worker) {
  if (viewer.role !== "admin") return buttons(leaseActions(worker.lease));
  return buttons(
    leaseActions(worker.lease),
    worker.drain ? resume(worker) : drain(worker),
    worker.state === "offline" && forget(worker),
  );
}

const resume = ({ name }) =>
  action({
    label: "Resume",
    subject: name,
    question: `Put ${name} back in service?`,
    act: () => post(["workers", name, "resume"]),
  });

const drain = ({ name, lease }) =>
  action({
    label: "Drain",
    subject: name,
    question: `Give ${name} no new leases?`,
    fields: () => [
      reasonField(),
      lease &&
        field("End its lease after this many minutes", "minutes", { type: "number", min: 0, placeholder: "never" }),
    ],
    async endings({ minutes }) {
      const latest = minutes && (await get(["workers", name])).lease;
      if (!latest) return [];
      const wait = minutes > 0 ? [{ text: "A lease that ends before the deadline is not affected." }] : [];
      return [...wait, ...(await endingsOfLease(latest.id, { isDrain: true }))];
    },
    act: ({ reason, minutes }) => post(["workers", name, "drain"], { reason, deadline: minutes ? 60 * minutes : null }),
  });

const forget = ({ name }) =>
  action({
    label: "Forget",
    subject: name,
    question: `Forget ${name}, and take it off the list?`,
    async endings() {
      const { lease, drain } = await get(["workers", name]);
      const text = drain && `its drain by ${drain.by} (${drain.reason}), so it takes leases if it starts again`;
      return [
        { text: "It returns if it starts again. Until then, nobody can fetch the outputs that wait on it." },
        ...(drain ? [{ id: "drain", text }] : []),
        ...(lease ? await (lease.part_of ? endingsOfPart(lease) : endingsOfLease(lease.id)) : []),
      ];
    },
    async act() {
      await send("DELETE", pathOf(["workers", name]));
      if (location.hash.split("?")[0] === href(["workers", name])) location.assign(href("workers"));
    },
  });
