import { cancel, owns, retry } from "./actions.js";
import { get, jobsWithIds, pathOf } from "./api.js";
import { h } from "./dom.js";
import { command, duration, exactTime, size } from "./format.js";
import { took } from "./jobs.js";
import { environment } from "./leases.js";
import { logCard } from "./log.js";
import { ago, badge, card, chips, facts, heading, idLink, link, table, userLink, when, workerLink } from "./widgets.js";

export async function job(query, id) {
  const found = await get(["jobs", id]);
  const attempt = Number(query.attempt) || found.attempts.length || 1;
  const columns = {
    Attempt: (_, index) => link(["jobs", id], { attempt: index + 1 }, index + 1),
    Worker: (each) => workerLink(each.worker),
    Lease: (each) => idLink("leases", each.lease),
    Started: (each) => ago(each.started),
    Took: took,
    Outcome: (each) => badge(outcomeOf(each)),
    Detail: (each) => each.result?.detail,
  };
  return [
    heading([`Job ${id} `, badge(found.state)], cancel(found) || retry(found)),
    found.waiting && h("div.card.callout", {}, found.waiting),
    h("div.pair", {}, card("Request", "", request(found)), card("Progress", "", progress(found))),
    await relatedJobs("Follows", found.spec.after ?? []),
    await relatedJobs("Waiting for it", found.followers),
    await logCard(found, attempt),
    card("Attempts", "", table(found.attempts, columns, "None yet.")),
  ];
}

async function relatedJobs(title, ids) {
  const found = new Map((await jobsWithIds(ids)).map((each) => [each.id, each]));
  const jobs = ids.map((id) => found.get(id) ?? { id, state: "deleted" });
  const columns = {
    Job: (each) => idLink("jobs", each.id),
    State: (each) => badge(each.state),
    Detail: (each) => each.result?.detail ?? each.waiting,
  };
  return jobs.length > 0 && card(title, "", table(jobs, columns));
}

function outcomeOf({ result }) {
  if (result?.outcome === "exited") return result.returncode ? "failed" : "succeeded";
  return result?.outcome ?? "running";
}

const request = ({ spec, user, tags, inputs }) =>
  facts({
    Command: h("pre", {}, command(spec.command.args)),
    User: userLink("jobs", user),
    Selector: chips(spec.selector),
    Tags: chips(tags, "jobs"),
    Priority: String(spec.priority),
    Threads: spec.threads,
    Devices: spec.same_host > 1 && `${spec.same_host} on one host`,
    Environment: spec.environment && askedEnvironment(spec.environment),
    "Time-out": duration(spec.command.timeout) || "none",
    "Longest wait": duration(spec.wait_timeout),
    Inputs: inputs && size(inputs.size),
  });

const askedEnvironment = ({ project, python, packages }) =>
  [project && "a project", python && `Python ${python}`, ...(packages ?? [])].filter(Boolean).join(", ");

const progress = (found) =>
  facts({
    Submitted: when(found.submitted),
    Started: when(found.attempts[0]?.started),
    Ended: when(found.ended),
    Retries: `${found.retries_used} of ${found.spec.retries} used`,
    Result: found.result?.detail,
    "Ran with": environment(found.result?.environment),
    Checkpoint: checkpoint(found),
    Outputs: outputs(found),
    "Not made": found.has_outputs && found.result.missing?.join(", "),
    "On the worker": found.kept && kept(found.kept),
    Lost: found.lost?.join("; "),
  });

function checkpoint({ id, user, spec, checkpoint: saved }) {
  if (!saved) return spec.checkpoint && `${spec.checkpoint}: not saved yet`;
  const address = { href: pathOf(["jobs", id, "checkpoint"]), download: `${id}-checkpoint.tar` };
  const what = `: number ${saved.number} of attempt ${saved.attempt}, ${size(saved.size)}, saved `;
  return [owns(user) ? h("a", address, spec.checkpoint) : spec.checkpoint, what, ago(saved.saved)];
}

function kept({ worker, until, files }) {
  const more = files.count > files.names.length ? ` and ${files.count - files.names.length} more` : "";
  const what = `${files.names.join(", ")}${more} (${size(files.size)})`;
  return [what, ", kept on ", workerLink(worker), " until ", exactTime(until)];
}

function outputs({ id, user, spec, result, has_outputs }) {
  const asked = [...spec.download, ...(spec.console_log ? ["console.log"] : [])];
  if (!has_outputs) return result && asked.length > 0 && `none (it asked for ${asked.join(", ")})`;
  const names = asked.filter((name) => !result.missing?.includes(name)).join(", ") || "all";
  return owns(user) ? h("a", { href: pathOf(["jobs", id, "outputs"]), download: `${id}.tar` }, names) : names;
}
