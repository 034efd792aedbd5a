// What admins and owners can do to leases, jobs and workers.

import { pathOf, send, viewer } from "./api.js";
import { action, field, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { href } from "./widgets.js";

export const owns = (owner) => viewer.role === "admin" || (viewer.role === "user" && viewer.name === owner);

export function buttons(...candidates) {
  const present = candidates.flat().filter(Boolean);
  return present.length > 0 && h("span.buttons", {}, present);
}

const post = (parts, body) => send("POST", pathOf(parts), { body });

const reasonField = () => field("Reason, for others to see", "reason");

export function leaseActions(lease) {
  if (!lease || lease.ended || !owns(lease.user)) return [];
  const order = (verb, body) => post(["leases", lease.id, verb], body);
  const which = `${lease.user}'s lease on ${lease.worker}`;
  const minutesField = () => field("Minutes", "minutes", { type: "number", min: 1, value: 60, required: true });
  return [
    lease.until &&
      action("Extend", `Extend ${which}?`, ({ minutes }) => order("extend", { seconds: 60 * minutes }), minutesField),
    lease.held && lease.user === viewer.name
      ? action("Release", `Give ${lease.worker} back, and delete the lease's files?`, () => order("release"))
      : action("Revoke", `End ${which} now?`, (values) => order("revoke", values), reasonField),
  ];
}

export function cancel(job) {
  const act = async () => {
    const { state } = await post(["jobs", job.id, "cancel"]);
    if (state !== "cancelled") tell("Nothing was cancelled", `Job ${job.id} had already ${state}.`);
  };
  return !job.result && owns(job.user) && action("Cancel job", `Cancel job ${job.id}?`, act);
}

export function retry(job) {
  const canRunAgain = ["failed", "cancelled"].includes(job.state) && owns(job.user);
  return canRunAgain && action("Retry job", `Run job ${job.id} again?`, () => post(["jobs", job.id, "retry"]));
}

export function cancelAll(filter) {
  const act = async () => {
    const { cancelled, of_others } = await send("POST", pathOf(["jobs", "cancel"], filter));
    const left = of_others ? `That leaves ${count(of_others, "job")} of other users.` : "None is left unfinished.";
    tell(`Cancelled ${count(cancelled, "job")}`, left);
  };
  const whose = viewer.role === "admin" ? "every unfinished job" : "your unfinished jobs";
  return viewer.role !== "viewer" && action("Cancel all", `Cancel ${whose} of ${filter.tag} in this list?`, act);
}

export function workerActions({ name, state, drain, lease }) {
  if (viewer.role !== "admin") return buttons(leaseActions(lease));
  const drainFields = () => [
    reasonField(),
    lease &&
      field("End its lease after this many minutes", "minutes", { type: "number", min: 0, placeholder: "never" }),
  ];
  const startDrain = ({ reason, minutes }) =>
    post(["workers", name, "drain"], { reason, deadline: minutes ? 60 * minutes : null });
  const remove = async () => {
    await send("DELETE", pathOf(["workers", name]));
    if (location.hash.split("?")[0] === href(["workers", name])) location.assign(href("workers"));
  };
  return buttons(
    leaseActions(lease),
    drain
      ? action("Resume", `Put ${name} back in service?`, () => post(["workers", name, "resume"]))
      : action("Drain", `Give ${name} no new leases?`, startDrain, drainFields),
    state === "offline" && action("Remove", `Remove ${name} from the list? It returns if it starts again.`, remove),
  );
}
