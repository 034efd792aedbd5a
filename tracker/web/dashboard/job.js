import { cancel, owns } from "./actions.js";
import { get, pathOf } from "./api.js";
import { h } from "./dom.js";
import { command, duration, size } from "./format.js";
import { took } from "./jobs.js";
import { logCard } from "./log.js";
import { ago, badge, card, chips, facts, heading, link, table, userLink, when, workerLink } from "./widgets.js";

export async function job(query, id) {
  const found = await get(["jobs", id]);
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
    heading([`Job ${id} `, badge(found.state)], cancel(found)),
    found.waiting && h("div.card.callout", {}, found.waiting),
    h("div.pair", {}, card("Request", "", request(found)), card("Progress", "", progress(found))),
    await logCard(found, attempt),
    card("Attempts", "", table(found.attempts, columns, "None yet.")),
  ];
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
    Retries: `${Math.max(0, found.attempts.length - 1)} of ${found.spec.retries} used`,
    Result: found.result?.detail,
    Outputs: outputs(found),
  });

function outputs({ id, user, spec, result, has_outputs }) {
  const names = [...spec.download, ...(spec.console_log ? ["console.log"] : [])].join(", ");
  if (!has_outputs) return result && names && `none (it asked for ${names})`;
  return owns(user) ? h("a", { href: pathOf(["jobs", id, "outputs"]), download: `${id}.tar` }, names) : names;
}
