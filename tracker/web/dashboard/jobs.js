import { cancelAll, UNFINISHED } from "./actions.js";
import { get, knownKeys } from "./api.js";
import { stateBar } from "./charts.js";
import { filters, ownerPicker, pager, paging, TAG_FIELD } from "./controls.js";
import { h } from "./dom.js";
import { command, count, duration, size, sum } from "./format.js";
import { ago, badge, card, chips, heading, idLink, link, table, timer, userLink } from "./widgets.js";

const STATES = ["succeeded", "failed", "cancelled", "running", "queued"];

export const took = (attempt) =>
  attempt && (attempt.ended ? duration(attempt.ended - attempt.started) : timer(attempt.started));

export async function jobs(query) {
  const { key, user, state, tag, search } = query;
  const filter = { key, user, tag, search };
  const [keys, page, counts] = await Promise.all([
    knownKeys(),
    get("jobs", { ...filter, state, ...paging(query) }),
    tag && get("job-counts", filter),
  ]);
  const commandOf = (each) => command(each.spec.command.args);
  const columns = {
    Job: (each) => idLink("jobs", each.id),
    State: (each) => badge(each.state),
    User: (each) => userLink("jobs", each.user),
    Key: (each) => h("span.name", {}, each.key),
    Tags: (each) => chips(each.tags, "jobs"),
    Command: (each) => h("details.command", {}, h("summary", {}, h("code", {}, commandOf(each)))),
    Submitted: (each) => ago(each.submitted),
    Ran: (each) => took(each.attempts.at(-1)),
    Detail: detail,
  };
  const firstJob = ["No jobs yet. Try ", h("code", {}, "fleetrpc submit --key KEY -- uname -a")];
  const none = state || Object.values(filter).some(Boolean) ? "No job matches." : firstJob;
  const fields = { key: keys, state: STATES, search: { placeholder: "Search" }, tag: TAG_FIELD };
  return [
    heading("Jobs", ownerPicker("jobs", query), filters("jobs", query, fields)),
    counts && sweep(filter, state, counts),
    card("", "", table(page.items, columns, none)),
    pager("jobs", query, page),
  ];
}

function detail({ state, result, waiting, checkpoint, kept, lost }) {
  const notes = [
    state === "failed" ? result.detail : waiting,
    checkpoint && state !== "succeeded" && ["its checkpoint was saved ", ago(checkpoint.saved)],
    kept && `${size(kept.files.size)} of outputs wait on ${kept.worker}`,
    lost?.length > 0 && "outputs are lost",
  ].filter(Boolean);
  return notes.length > 0 && notes.map((note) => h("p", {}, note));
}

function sweep(filter, chosenState, counts) {
  const [total, unfinished] = [sum(Object.values(counts)), counts.queued + counts.running];
  const title = `${filter.tag}: ${(total - unfinished).toLocaleString()} of ${count(total, "job")} finished`;
  const bar = stateBar(STATES, counts, (state, ...content) => link("jobs", { ...filter, state }, content));
  const canCancel = UNFINISHED.some((state) => counts[state] && (chosenState || state) === state);
  const aside = canCancel && cancelAll({ ...filter, state: chosenState });
  return total > 0 && h("section.card", { "data-key": "sweep" }, h("div.heading", {}, h("h2", {}, title), aside), bar);
}
