import { get, knownKeys, now } from "./api.js";
import { meter, useOverTime } from "./charts.js";
import { filters, pager, paging, SPANS, segments, spanOf, spanPicker } from "./controls.js";
import { h } from "./dom.js";
import { count, duration, rounded, sum } from "./format.js";
import { card, empty, heading, link, muted } from "./widgets.js";

const BUCKETS = 96;
const ROWS = 20;
const GROUPINGS = { "By user": "user", "By key": "key", "By tag": "tag" };

export async function usage(query) {
  const span = spanOf(query, "7d");
  const by = Object.values(GROUPINGS).includes(query.by) ? query.by : "user";
  const [tag, value] = (query.tag ?? "").split("=");
  const grouping = by === "tag" ? tag && `tag:${tag}` : by;
  const [keys, report] = await Promise.all([
    knownKeys(),
    get("usage", { since: now() - SPANS[span], buckets: BUCKETS, key: query.key, by: grouping }),
  ]);
  const ofAllKeys = (name) =>
    Array.from({ length: BUCKETS }, (_, index) => sum(Object.values(report.keys).map((each) => each[name][index])));
  const series = { busy: ofAllKeys("busy"), in_service: ofAllKeys("in_service") };
  const { offset } = paging(query, ROWS);
  const bars = report.groups.slice(offset, offset + ROWS).map((group) => {
    const filter = { key: query.key, [by]: by === "tag" ? `${tag}=${group.name}` : group.name };
    const name = group.name === null ? "without this tag" : link("leases", filter, group.name);
    return bar(name, group, report.groups[0].device_seconds);
  });
  const fields = { key: keys, ...(by === "tag" && { tag: { placeholder: "Name of the tag" } }) };
  const none = grouping ? "No device was used in this time." : "Type the name of a tag above, such as sweep.";
  const hint =
    by === "tag" &&
    value !== undefined &&
    muted(`Use is grouped by a tag's name, so this shows every value of ${tag}.`);
  return [
    heading("Usage", filters("usage", query, fields), spanPicker("usage", query, span)),
    h("section.card.tall", {}, useOverTime("Devices in use", report, series)),
    card("Device time", segments("usage", query, "by", GROUPINGS, by), hint, bars.length ? bars : empty(none)),
    pager("usage", query, { total: report.groups.length, offset, items: bars }, ROWS),
  ];
}

function bar(name, group, most) {
  const figures = [
    `${duration(group.device_seconds)} (${rounded(100 * group.share)}% of the time in service)`,
    count(group.leases, "lease"),
    `waited ${duration(group.waiting_seconds)}`,
    group.jobs_without_device > 0 &&
      `${count(group.jobs_without_device, "job")} without a device waited ${duration(group.seconds_without_device)}`,
  ];
  const row = meter(h("span", {}, name), group.device_seconds / most, figures.filter(Boolean).join(", "), "active");
  row.dataset.key = `group ${group.name}`;
  return row;
}
