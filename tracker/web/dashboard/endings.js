// What ending a lease or some jobs takes with it, as `action` lists that.

import { get, getAll, jobsWithIds } from "./api.js";
import { command, count } from "./format.js";

export async function endingsOfLease(id, { isDrain = false } = {}) {
  let lease = await get(["leases", id]);
  if (lease.part_of) lease = await get(["leases", lease.part_of]);
  if (lease.ended) return [{ text: `Lease ${lease.id} has ended already.` }];
  const workers = [lease.worker, ...lease.parts].join(", ");
  const guests = [...new Set(lease.attached)].filter((user) => user !== lease.user);
  const running = await getAll("jobs", { user: lease.user, state: "running" });
  const job = running.find((each) => each.attempts.at(-1).lease === lease.id);
  const isQueuedAgain = isDrain && job?.spec.checkpoint;
  return [
    { id: lease.id, text: `${lease.user}'s lease ${lease.id} on ${workers}` },
    ...guests.map((user) => ({ id: `guest ${user}`, text: `${user}'s work in that lease` })),
    ...(isQueuedAgain
      ? [{ text: `Job ${job.id} then goes back to the queue, and goes on from its checkpoint.` }]
      : await endingsOfJobs(job ? [job] : [])),
  ];
}

// Forgetting a worker that has only a part of a lease ends no more than that part.
export function endingsOfPart({ id, user, worker, part_of }) {
  return [
    { id, text: `${worker}'s part of ${user}'s lease ${part_of}` },
    { text: `That lease goes on without ${worker}, but may end if ${worker} returns.` },
  ];
}

// The jobs themselves, and all that follow them, which can then never run.
export async function endingsOfJobs(jobs) {
  const all = new Map(jobs.map((job) => [job.id, ending(job)]));
  for (let latest = jobs; latest.length > 0; ) {
    const followers = new Set(latest.flatMap((job) => job.followers).filter((id) => !all.has(id)));
    latest = await jobsWithIds([...followers]);
    for (const job of latest) all.set(job.id, { ...ending(job, ", which follows one of those"), isFollower: true });
  }
  return [...all.values()];
}

const ending = ({ id, user, state, spec }, more = "") => ({
  id,
  text: `${user}'s ${state} job ${id}${more}: ${command(spec.command.args).slice(0, 200)}`,
});

// Such as "3 jobs: 2 queued of alice, 1 running of bob."
export function tally(jobs) {
  const groups = Map.groupBy(jobs, ({ state, user }) => `${state} of ${user}`);
  const parts = [...groups].map(([kind, alike]) => `${alike.length.toLocaleString()} ${kind}`);
  return jobs.length ? `${count(jobs.length, "job")}: ${parts.join(", ")}.` : "No job is left to cancel.";
}
