// Asking before an action, and saying what came of it.

import { pathOf, reloadPage, send, Unreachable, viewer } from "./api.js";
import { h } from "./dom.js";

export const dialog = document.querySelector("dialog");

const closeButton = (label) => h("button", { type: "button", onclick: () => dialog.close() }, label);

function show(form) {
  dialog.replaceChildren(form);
  if (!dialog.open) dialog.showModal();
}

export function tell(title, ...content) {
  const paragraphs = content.map((each) => h("p", {}, each));
  show(h("form", {}, h("h2", {}, title), paragraphs, h("div.buttons", {}, closeButton("Close"))));
}

export const field = (label, name, attributes = {}) => h("label", {}, label, h("input", { name, ...attributes }));

// A button that asks `question`. `act` gets the values of the `fields`, and may `tell` what came of it.
export function action(label, question, act, fields = () => []) {
  const ask = () => {
    const asker = viewer.name;
    const refusal = h("p.refusal");
    const confirm = h("button.primary", {}, label);
    const onsubmit = async (event) => {
      event.preventDefault();
      confirm.disabled = true;
      refusal.textContent = await attempt(asker, () => act(Object.fromEntries(new FormData(form))));
      confirm.disabled = false;
      if (refusal.textContent) return;
      if (form.isConnected) dialog.close();
      reloadPage();
    };
    const buttons = h("div.buttons", {}, closeButton("Back"), confirm);
    const form = h("form", { onsubmit }, h("h2", {}, question), fields(), refusal, buttons);
    show(form);
  };
  return h("button", { type: "button", onclick: ask }, label);
}

// Gives what went wrong, or "".
async function attempt(asker, act) {
  let isSent = false;
  try {
    const { name } = await send("GET", pathOf("whoami"));
    if (name !== asker) return `Another tab has signed in as ${name}, so nothing was done.`;
    isSent = true;
    await act();
    return "";
  } catch (error) {
    if (!(error instanceof Unreachable)) return error.message;
    return `${error.message} ${isSent ? "This may or may not have been done." : "Nothing was done."}`;
  }
}
