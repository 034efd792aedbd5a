import { cancel } from "./actions.js";
import { get, now, pathOf, viewer } from "./api.js";
import { h } from "./dom.js";
import { ago, command, duration, size } from "./format.js";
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
  table,
  workerLink,
} from "./widgets.js";

const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
const MOST_CHARACTERS = 200_000;

const took = (attempt) => attempt && duration((attempt.ended ?? now()) - attempt.started);

export async function jobs(query) {
  const { key, user, state, tag } = query;
  const [summary, page] = await Promise.all([
    get("summary", { limit: 0 }),
    get("jobs", { key, user, state, tag, ...paging(query) }),
  ]);
  const columns = {
    Job: (each) => link(["jobs", each.id], {}, h("code", {}, each.id)),
    State: (each) => badge(each.state),
    User: (each) => each.user,
    Key: (each) => each.key,
    Tags: (each) => Object.keys(each.tags).length > 0 && chips(each.tags),
    Command: (each) => h("code.clipped", {}, command(each.spec.command.args)),
    Submitted: (each) => ago(each.submitted),
    Ran: (each) => took(each.attempts.at(-1)),
    Detail: (each) => (each.state === "failed" ? each.result.detail : each.waiting),
  };
  const none =
    key || user || state || tag
      ? "No job matches."
      : ["No jobs yet. Try ", h("code", {}, "fleetrpc submit --key KEY -- uname -a")];
  return () => [
    heading(
      "Jobs",
      filters("jobs", query, { key: Object.keys(summary.keys), state: STATES, user: "User", tag: "Tag: NAME=VALUE" }),
    ),
    card("", "", table(page.items, columns, none)),
    pager("jobs", query, page),
  ];
}

let log = {};

// Only what is new is fetched, and only the end is kept.
async function followLog(id, attempt) {
  if (log.id !== id || log.attempt !== attempt)
    log = { id, attempt, offset: 0, entries: [], characters: 0, isCut: false };
  const own = log;
  while (!own.complete) {
    const page = await get(["jobs", id, "logs"], { attempt, offset: own.offset });
    Object.assign(own, { offset: page.offset, complete: page.complete });
    if (!page.entries.length) break;
    for (const entry of page.entries) {
      own.entries.push(entry);
      own.characters += entry.text.length;
    }
    while (own.characters > MOST_CHARACTERS && own.entries.length > 1) {
      own.characters -= own.entries.shift().text.length;
      own.isCut = true;
    }
  }
  return own;
}

export async function job(query, id) {
  const found = await get(["jobs", id]);
  const attempt = Number(query.attempt) || found.attempts.length || 1;
  const { entries, isCut } = await followLog(id, attempt);
  const columns = {
    Attempt: (_, index) => link(["jobs", id], { attempt: index + 1 }, index + 1),
    Worker: (each) => workerLink(each.worker),
    Started: (each) => ago(each.started),
    Took: took,
    Outcome: (each) => badge(each.result?.outcome ?? "running"),
    Detail: (each) => each.result?.detail,
  };
  const mayFetch =
    found.result && found.spec.download.length > 0 && (viewer.role === "admin" || viewer.name === found.user);
  const text = entries.map((entry) => h(entry.stream === "stderr" ? "span.stderr" : "span", {}, entry.text));
  const about = () => ({
    Command: h("code", {}, command(found.spec.command.args)),
    User: found.user,
    Key: found.key,
    Tags: Object.keys(found.tags).length > 0 && chips(found.tags),
    Submitted: ago(found.submitted),
    Inputs: found.inputs && size(found.inputs.size),
    Outputs:
      mayFetch &&
      h("a", { href: pathOf("jobs", id, "outputs"), download: `${id}.tar` }, found.spec.download.join(", ")),
    Result: found.result?.detail,
    Waiting: found.waiting && link("queue", { user: found.user }, found.waiting),
  });
  return () => [
    heading([`Job ${id} `, badge(found.state)], cancel(found)),
    card("", "", facts(about())),
    card(
      found.attempts.length > 1 ? `Log of attempt ${attempt}` : "Log",
      isCut && muted("The end of it; `fleetrpc job logs` prints all."),
      text.length
        ? h(
            "div.log",
            { tabindex: 0 },
            h(
              "pre",
              {},
              text.map((each) => each.cloneNode(true)),
            ),
          )
        : empty("Nothing was printed so far."),
    ),
    card("Attempts", "", table(found.attempts, columns, "None yet.")),
  ];
}
