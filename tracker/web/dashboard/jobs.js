import { cancelAll } from "./actions.js";
import { get, knownKeys } from "./api.js";
import { stateBar } from "./charts.js";
import { filters, ownerPicker, pager, paging, TAG_FIELD } from "./controls.js";
import { h } from "./dom.js";
import { command, count, duration, sum } from "./format.js";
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
    Key: (each) => each.key,
    Tags: (each) => chips(each.tags, "jobs"),
    Command: (each) => h("details.command", {}, h("summary", {}, h("code", {}, commandOf(each)))),
    Submitted: (each) => ago(each.submitted),
    Ran: (each) => took(each.attempts.at(-1)),
    Detail: (each) => (each.state === "failed" ? each.result.detail : each.waiting),
  };
  const firstJob = ["No jobs yet. Try ", h("code", {}, "fleetrpc submit --key KEY -- uname -a")];
  const none = state || Object.values(filter).some(Boolean) ? "No job matches." : firstJob;
  const fields = { key: keys, state: STATES, search: { placeholder: "Search" }, tag: TAG_FIELD };
  return [
    heading("Jobs", ownerPicker("jobs", query), filters("jobs", query, fields)),
    counts && sweep(filter, counts),
    card("", "", table(page.items, columns, none)),
    pager("jobs", query, page),
  ];
}

function sweep(filter, counts) {
  const [total, unfinished] = [sum(Object.values(counts)), counts.queued + counts.running];
  const title = `${filter.tag}: ${(total - unfinished).toLocaleString()} of ${count(total, "job")} finished`;
  const bar = stateBar(STATES, counts, (state, ...content) => link("jobs", { ...filter, state }, content));
  return total > 0 && card(title, unfinished > 0 && cancelAll(filter), bar);
}
