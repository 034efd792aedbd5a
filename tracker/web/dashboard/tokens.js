import { buttons } from "./actions.js";
import { get, pathOf, send } from "./api.js";
import { pager, paging } from "./controls.js";
import { action, field, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { duration, exactTime } from "./format.js";
import { card, commandLine, heading, link, table } from "./widgets.js";

const ROLES = ["user", "viewer", "worker", "admin"];

export async function tokens(query) {
  const page = await get("tokens", paging(query));
  const columns = {
    Name: (each) => (asksForDevices(each.role) ? link("leases", { user: each.name }, each.name) : each.name),
    Role: (each) => each.role,
    Created: (each) => exactTime(each.created),
    "Max devices": (each) => each.limits.max_devices,
    "Max priority": (each) => each.limits.max_priority,
    "Max time": (each) => duration(each.limits.max_time),
    Keys: (each) => each.limits.keys?.join(", "),
    "": (each) => buttons(each.role !== "viewer" && changeLimits(each), revoke(each)),
  };
  return [
    heading("Tokens", create()),
    card("", "", table(page.items, columns, "There is only the tracker's own token so far.")),
    pager("tokens", query, page),
  ];
}

const asksForDevices = (role) => role === "user" || role === "admin";

function create() {
  const act = async ({ name, role, ...values }) => {
    const { token } = await send("POST", pathOf("tokens"), { body: { name, role, limits: limitsFrom(values) } });
    tell(`The token of ${name}`, "Copy it now. It cannot be shown again.", commandLine(token));
  };
  const fields = () => {
    const limits = h("div.fields", {}, limitFields("user", {}));
    const onchange = ({ target }) => limits.replaceChildren(...limitFields(target.value, {}));
    const options = ROLES.map((role) => new Option(role));
    const role = h("label", {}, "Role", h("select", { name: "role", onchange }, options));
    return [field("Name", "name", { required: true }), role, limits];
  };
  return action("New token", "Make a token", act, fields);
}

function changeLimits({ name, role, limits }) {
  const act = (values) => send("PATCH", pathOf(["tokens", name]), { body: limitsFrom(values) });
  return action("Set limits", `The limits of ${name}`, act, () => limitFields(role, limits));
}

function revoke({ name }) {
  const act = () => send("DELETE", pathOf(["tokens", name]));
  return action("Revoke", `Revoke ${name}'s token, and end its connections, leases and jobs?`, act);
}

function limitFields(role, limits) {
  const number = (label, name, value, more) =>
    field(label, name, { type: "number", placeholder: "any", value, ...more });
  const keys = field("Keys, separated by commas", "keys", { placeholder: "any", value: limits.keys?.join(", ") });
  if (!asksForDevices(role)) return role === "worker" ? [keys] : [];
  return [
    number("Most devices at once", "devices", limits.max_devices, { min: 0 }),
    number("Highest priority", "priority", limits.max_priority),
    number("Longest lease, in minutes", "minutes", limits.max_time && limits.max_time / 60, { min: 0, step: "any" }),
    keys,
  ];
}

const limitsFrom = ({ devices, priority, minutes, keys }) => ({
  max_devices: devices ? Number(devices) : null,
  max_priority: priority ? Number(priority) : null,
  max_time: minutes ? 60 * minutes : null,
  keys: keys?.trim() ? keys.split(",").map((key) => key.trim()) : null,
});
