// Asking before an action, and saying what came of it.

import { pathOf, reloadPage, send, Unreachable, viewer } from "./api.js";
import { h, update } from "./dom.js";

export const dialog = document.querySelector("dialog");

const closeButton = (label) => h("button", { type: "button", onclick: () => dialog.close() }, label);

function show(form) {
  dialog.replaceChildren(form);
  if (!dialog.open) dialog.showModal();
}

export function tell(title, ...content) {
  const paragraphs = content.map((each) => (each instanceof Node ? each : h("p", {}, each)));
  show(h("form", {}, h("h2", {}, title), paragraphs, h("div.buttons", {}, closeButton("Close"))));
}

export const field = (label, name, attributes = {}) => h("label", {}, label, h("input", { name, ...attributes }));

// A button that asks `question`, and then calls `act` with the values of the `fields` and the endings that were shown.
//
// `endings` is given those values too, and lists what the action will end, each as `{ id, text }`, or as `{ text }` for
// a remark. Nothing is ended that was not shown: if the list has grown by the time of the confirmation, it is shown
// again. For that second look, `endings` is also given what was shown.
export function action({ label, subject = "", ...dialogue }) {
  return h("button", { type: "button", "data-key": `${label} ${subject}`, onclick: () => ask(label, dialogue) }, label);
}

function ask(label, { question, fields = () => [], endings = () => [], act }) {
  const asker = viewer.name;
  const list = h("div.endings", { "aria-live": "polite" });
  const inputs = h("fieldset.fields", {}, fields());
  const refusal = h("p.refusal", { role: "alert" });
  const confirm = h("button.primary", {}, label);
  const values = () => Object.fromEntries(new FormData(form));
  let shown = null;
  let latest;

  function showEndings(found) {
    shown = found;
    const items = found.filter(({ id }) => id).map(({ text }) => h("li", {}, text));
    const remarks = found.filter(({ id }) => !id).map(({ text }) => h("p", {}, text));
    update(list, [remarks, items.length > 0 && [h("b", {}, "This ends:"), h("ul", { tabindex: 0 }, items)]]);
  }

  async function lookAhead() {
    confirm.disabled = true;
    const looking = Promise.resolve(endings(values())).catch((error) => error);
    latest = looking;
    const found = await looking;
    if (looking !== latest) return; // a field has changed again
    if (Array.isArray(found)) showEndings(found);
    refusal.textContent = found.message ?? "";
    confirm.disabled = false;
  }

  // Gives the reason not to act, or "".
  async function lookAgain(chosen) {
    const { name } = await send("GET", pathOf("whoami"));
    if (name !== asker) return `Another tab has signed in as ${name}, so nothing was done.`;
    const seen = new Set(shown?.map(({ id }) => id));
    const found = await endings(chosen, shown);
    if (found.every(({ id }) => !id || seen.has(id))) return "";
    showEndings(found);
    return "This has changed meanwhile, so nothing was done. Look at it again.";
  }

  async function onsubmit(event) {
    event.preventDefault();
    const chosen = values();
    const wasCalledOff = () => !(dialog.open && form.isConnected) && "It was called off.";
    inputs.disabled = confirm.disabled = true;
    refusal.textContent = await attempt(
      async () => (await lookAgain(chosen)) || wasCalledOff(),
      () => act(chosen, shown),
    );
    inputs.disabled = confirm.disabled = false;
    if (!refusal.textContent && form.isConnected) dialog.close();
    reloadPage();
  }

  const buttons = h("div.buttons", {}, closeButton("Back"), confirm);
  const form = h("form", { onsubmit, oninput: lookAhead }, h("h2", {}, question), inputs, list, refusal, buttons);
  show(form);
  lookAhead();
}

// Gives what went wrong, or "".
async function attempt(findObstacle, act) {
  let isSent = false;
  try {
    const obstacle = await findObstacle();
    if (obstacle) return obstacle;
    isSent = true;
    await act();
    return "";
  } catch (error) {
    if (!(error instanceof Unreachable)) return error.message;
    return `${error.message} ${isSent ? "This may or may not have been done." : "Nothing was done."}`;
  }
}
