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
    Name: (each) =>
      asksForDevices(each.role) ? link("leases", { user: each.name }, visible(each.name)) : visible(each.name),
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

// An earlier release let a name begin or end with a space.
const visible = (name) => (name === name.trim() ? name : JSON.stringify(name));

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
  return action({ label: "New token", question: "Make a token", fields, act });
}

// Sends only the limits that were edited, since someone else may have changed the others meanwhile.
function changeLimits({ name, role, limits }) {
  const before = limitsFrom(textsOf(limits));
  const edited = (values) =>
    Object.fromEntries(
      Object.entries(limitsFrom(values)).filter(
        ([limit, value]) => JSON.stringify(value) !== JSON.stringify(before[limit]),
      ),
    );
  return action({
    label: "Set limits",
    question: `The limits of ${visible(name)}`,
    fields: () => limitFields(role, limits),
    endings: (values) => effects({ name, limits: edited(values) }),
    act: (values) => send("PATCH", pathOf("tokens", { name }), { body: edited(values) }),
  });
}

const revoke = ({ name }) =>
  action({
    label: "Revoke",
    question: `Revoke ${visible(name)}'s token, and end its connections, leases and jobs?`,
    endings: () => effects({ name }),
    act: () => send("DELETE", pathOf("tokens", { name })),
  });

async function effects(change) {
  const { unknown_keys, endings } = await send("POST", pathOf("token-effects"), { body: change });
  return [
    ...unknown_keys.map((key) => ({ text: `No worker has the key "${key}".` })),
    ...endings.map(({ id, what, why }) => ({ id, text: change.limits ? `${what}: ${why}` : what })),
  ];
}

function limitFields(role, limits) {
  const texts = textsOf(limits);
  const box = (label, name, more) => field(label, name, { placeholder: "any", value: texts[name], ...more });
  const keys = box("Keys, separated by commas", "keys");
  if (!asksForDevices(role)) return role === "worker" ? [keys] : [];
  return [
    box("Most devices at once", "devices", { type: "number", min: 0 }),
    box("Highest priority", "priority", { type: "number" }),
    box("Longest lease, in minutes", "minutes", { type: "number", min: 0, step: "any" }),
    keys,
  ];
}

const textsOf = ({ max_devices, max_priority, max_time, keys }) => ({
  devices: String(max_devices ?? ""),
  priority: String(max_priority ?? ""),
  minutes: max_time ? String(max_time / 60) : "",
  keys: keys?.join(", ") ?? "",
});

const limitsFrom = ({ devices, priority, minutes, keys }) => ({
  max_devices: devices ? Number(devices) : null,
  max_priority: priority ? Number(priority) : null,
  max_time: minutes ? 60 * minutes : null,
  keys: keys?.trim() ? keys.split(",").map((key) => key.trim()) : null,
});
