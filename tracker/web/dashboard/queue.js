import { get, knownKeys, now } from "./api.js";
import { filters, ownerPicker, pager, paging, TAG_FIELD } from "./controls.js";
import { h } from "./dom.js";
import { card, chips, heading, idLink, table, timer, userLink } from "./widgets.js";

const ORDER =
  "Places count within a key, or for a named worker among those that could take it. Higher priority goes first, " +
  "then whoever holds fewest devices, then whoever was served longest ago. " +
  "A request that no worker could serve at present has no place, and holds nobody up.";

export async function queue(query) {
  const { key, user, tag, search } = query;
  const [keys, page] = await Promise.all([knownKeys(), get("requests", { key, user, tag, search, ...paging(query) })]);
  const fields = { key: keys, search: { placeholder: "Search" }, tag: TAG_FIELD };
  const none = key || user || tag || search ? "No request matches." : "Nobody is waiting.";
  return [
    heading("Queue", ownerPicker("queue", query), filters("queue", query, fields)),
    card("", "", queueTable(page.items, none)),
    pager("queue", query, page),
    h("p.muted", {}, ORDER),
  ];
}

export function queueTable(requests, whenEmpty) {
  const columns = {
    Place: (each) => h("b", {}, each.reason === "all_busy" ? each.position : "–"),
    User: (each) => userLink("queue", each.user),
    Wants: (each) => [...Map.groupBy(each.wants, (one) => JSON.stringify(one)).values()].map(devices),
    Tags: (each) => chips(each.tags, "queue"),
    Job: (each) => each.id.startsWith("job ") && idLink("jobs", each.id.slice(4)),
    Priority: (each) => each.priority !== 1 && String(each.priority),
    Waited: (each) => timer(now() - each.waited),
    Why: (each) => each.detail,
  };
  return table(requests, columns, whenEmpty);
}

function devices(alike) {
  const { key, name, labels } = alike[0];
  const asked = Object.entries(labels).filter(([label]) => label !== "protocol");
  return h(
    "p",
    {},
    alike.length > 1 && `${alike.length} × `,
    h("span.name", {}, name ?? key),
    " ",
    chips(Object.fromEntries(asked)),
  );
}
