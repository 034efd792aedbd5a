import { cancel, owns, retry } from "./actions.js";
import { get, pathOf } from "./api.js";
import { h } from "./dom.js";
import { command, duration, exactTime, size } from "./format.js";
import { took } from "./jobs.js";
import { logCard } from "./log.js";
import { ago, badge, card, chips, facts, heading, link, table, userLink, when, workerLink } from "./widgets.js";

export async function job(query, id) {
  const found = await get(["jobs", id]);
  const earlier = await earlierJobs(found);
  const attempt = Number(query.attempt) || found.attempts.length || 1;
  const columns = {
    Attempt: (_, index) => link(["jobs", id], { attempt: index + 1 }, index + 1),
    Worker: (each) => workerLink(each.worker),
    Started: (each) => ago(each.started),
    Took: took,
    Outcome: (each) => badge(outcomeOf(each)),
    Detail: (each) => each.result?.detail,
  };
  return [
    heading([`Job ${id} `, badge(found.state)], cancel(found) || retry(found)),
    found.waiting && h("div.card.callout", {}, found.waiting),
    h("div.pair", {}, card("Request", "", request(found)), card("Progress", "", progress(found))),
    earlier.length > 0 && card("Follows", "", table(earlier, earlierColumns)),
    await logCard(found, attempt),
    card("Attempts", "", table(found.attempts, columns, "None yet.")),
  ];
}

const earlierColumns = {
  Job: (each) => link(["jobs", each.id], {}, each.id),
  State: (each) => badge(each.state),
  Detail: (each) => each.result?.detail ?? each.waiting,
};

// Asks for a hundred at a time, since a job can follow more than one address can name.
async function earlierJobs({ spec }) {
  const ids = spec.after ?? [];
  const found = new Map();
  for (let start = 0; start < ids.length; start += 100) {
    const page = await get(["jobs"], { id: ids.slice(start, start + 100), limit: 100 });
    for (const each of page.items) found.set(each.id, each);
  }
  return ids.map((id) => found.get(id) ?? { id, state: "deleted" });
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
    "Time-out": duration(spec.command.timeout) || "none",
    "Longest wait": duration(spec.wait_timeout),
    Inputs: inputs && size(inputs.size),
  });

const progress = (found) =>
  facts({
    Submitted: when(found.submitted),
    Started: when(found.attempts[0]?.started),
    Ended: when(found.ended),
    Retries: `${found.retries_used} of ${found.spec.retries} used`,
    Result: found.result?.detail,
    Checkpoint: checkpoint(found),
    Outputs: outputs(found),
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
  const names = [...spec.download, ...(spec.console_log ? ["console.log"] : [])].join(", ");
  if (!has_outputs) return result && names && `none (it asked for ${names})`;
  return owns(user) ? h("a", { href: pathOf(["jobs", id, "outputs"]), download: `${id}.tar` }, names) : names;
}
