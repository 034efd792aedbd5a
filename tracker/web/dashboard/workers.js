import { workerActions } from "./actions.js";
import { get } from "./api.js";
import { filters, pager, paging, TAG_FIELD } from "./controls.js";
import { h } from "./dom.js";
import { dateAndTime, size } from "./format.js";
import { holder } from "./leases.js";
import { badge, card, chips, commandLine, heading, table, trackerAddress, workerLink } from "./widgets.js";

export const STATES = ["free", "busy", "preparing", "cooling", "quarantined", "drained", "offline"];

export function findWorkers(query, rows) {
  const { key, search, user, tag } = query;
  return get("workers", { key, search, user, tag, state: query.state?.split(","), ...paging(query, rows) });
}

// All that is wrong with a worker, or about to change. Any of it can hold together with the rest.
export function notes({ state, fault, reason, drain, stopping, lease, telemetry }) {
  const deadline = lease?.drain_deadline ? `; its lease ends by ${dateAndTime(lease.drain_deadline)}` : "";
  const all = [
    state === "preparing" ? reason : fault,
    drain && `${lease ? "draining" : "drained"} by ${drain.by}: ${drain.reason}${deadline}`,
    stopping && "the worker is stopping, and takes no new lease",
    state !== "offline" && telemetry.warnings,
  ];
  const texts = [...new Set(all.flat())].filter(Boolean);
  return texts.length > 0 && texts.map((text) => h("p", {}, text));
}

export async function workers(query) {
  const [summary, page] = await Promise.all([get("summary", { limit: 0 }), findWorkers(query)]);
  if (!Object.values(summary.keys).some((counts) => counts.total)) return firstWorker();
  const reading = (show) => (each) => each.state !== "offline" && show(each.telemetry);
  const gpuLoad = ({ use, memory_used }) =>
    h("p", {}, [Number.isFinite(use) && `${use}%`, memory_used && size(memory_used)].filter(Boolean).join(", "));
  const columns = {
    Worker: (each) => workerLink(each.name),
    Key: (each) => h("span.name", {}, each.key),
    State: (each) => badge(each.state),
    Holder: (each) => each.lease && holder(each.lease),
    Tags: (each) => chips(each.lease?.tags, "workers"),
    Load: reading(({ load }) => load?.toFixed?.(1)),
    GPU: reading(({ gpus }) => gpus?.map?.(gpuLoad)),
    Heat: reading(({ temperature }) => temperature?.toFixed?.(0).concat(" °C")),
    Labels: (each) => chips(each.labels),
    Note: notes,
    "": workerActions,
  };
  const fields = { key: Object.keys(summary.keys), state: STATES, search: { placeholder: "Name" }, tag: TAG_FIELD };
  return [
    heading("Workers", filters("workers", query, { ...fields, user: { placeholder: "Holder" } })),
    card("", "", table(page.items, columns, "No worker matches.")),
    pager("workers", query, page),
  ];
}

export const firstWorker = () =>
  h(
    "section.card.welcome",
    {},
    h("h1", {}, "No workers yet"),
    h("p", {}, "Make a token for your devices:"),
    commandLine("fleetrpc token create devices --role worker > worker.token"),
    h("p", {}, "Copy that file to a device, and start a worker there. It appears here at once."),
    commandLine(`fleetrpc worker --tracker ${trackerAddress()} --token-file worker.token --key my-board`),
  );
