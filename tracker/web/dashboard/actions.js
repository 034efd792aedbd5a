// What admins and owners can do. Each asks first, and shows a refusal where it was asked.

import { pathOf, send, viewer } from "./api.js";
import { h } from "./dom.js";

const mayEnd = (owner) => viewer.role === "admin" || (viewer.role === "user" && viewer.name === owner);

function action(label, question, path, asksReason) {
  const ask = () => {
    const dialog = document.querySelector("dialog");
    const refusal = h("p.refusal");
    const onsubmit = async (event) => {
      event.preventDefault();
      try {
        await send("POST", pathOf(...path), { body: Object.fromEntries(new FormData(event.target)) });
        dialog.close();
        dispatchEvent(new Event("fleetchange"));
      } catch (error) {
        refusal.textContent = error.message;
      }
    };
    const reason =
      asksReason && h("input", { name: "reason", placeholder: "Reason, for others to see", "aria-label": "Reason" });
    const buttons = [
      h("button", { type: "button", onclick: () => dialog.close() }, "Back"),
      h("button.primary", {}, label),
    ];
    dialog.replaceChildren(
      h("form", { onsubmit }, h("h2", {}, question), reason, refusal, h("div.buttons", {}, buttons)),
    );
    dialog.showModal();
  };
  return h("button", { type: "button", onclick: ask }, label);
}

export const revoke = (lease) =>
  mayEnd(lease.user) &&
  action("Revoke", `End ${lease.user}'s lease on ${lease.worker} now?`, ["leases", lease.id, "revoke"], true);

export const cancel = (job) =>
  !job.result && mayEnd(job.user) && action("Cancel job", `Cancel job ${job.id}?`, ["jobs", job.id, "cancel"]);

export function workerActions(worker) {
  const service = worker.drain
    ? action("Resume", `Put ${worker.name} back in service?`, ["workers", worker.name, "resume"])
    : action("Drain", `Give ${worker.name} no new leases?`, ["workers", worker.name, "drain"], true);
  const buttons = [worker.lease && revoke(worker.lease), viewer.role === "admin" && service].filter(Boolean);
  return buttons.length > 0 && h("span.buttons", {}, buttons);
}
