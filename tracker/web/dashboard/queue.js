import { get, viewer } from "./api.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { card, chips, filters, heading, link, pager, paging, table } from "./widgets.js";

export async function queue(query) {
  const [summary, page] = await Promise.all([
    get("summary", { limit: 0 }),
    get("requests", { key: query.key, user: query.user, tag: query.tag, ...paging(query) }),
  ]);
  return () => [
    heading("Queue", filters("queue", query, { key: Object.keys(summary.keys), user: "User", tag: "Tag: NAME=VALUE" })),
    card("", "", queueTable(page.items)),
    pager("queue", query, page),
    h(
      "p.muted",
      {},
      "Places count within a key. Higher priority goes first, then whoever holds fewest devices, then whoever was served longest ago.",
    ),
  ];
}

export function queueTable(requests) {
  const wants = ({ key, name, labels: { protocol, ...labels }, devices }) => [
    devices > 1 && `${devices} × `,
    name ?? key,
    " ",
    chips(labels),
  ];
  const columns = {
    Place: (each) => h("b", {}, each.position),
    User: (each) => [
      link("queue", { user: each.user }, each.user),
      each.user === viewer.name && h("span.chip", {}, "you"),
    ],
    Wants: wants,
    Tags: (each) => Object.keys(each.tags).length > 0 && chips(each.tags),
    Job: (each) => each.id.startsWith("job ") && link(["jobs", each.id.slice(4)], {}, h("code", {}, each.id.slice(4))),
    Priority: (each) => each.priority !== 1 && String(each.priority),
    Waited: (each) => duration(each.waited),
    Why: (each) => each.detail,
  };
  return table(requests, columns, "Nobody is waiting.");
}
