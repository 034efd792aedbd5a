// Signing in and out. All tabs of a browser share one cookie, so any of them can change who the others are.

import { get, reloadPage, send, viewer } from "./api.js";
import { dialog, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { muted } from "./widgets.js";

const otherTabs = new BroadcastChannel(location.pathname);
otherTabs.onmessage = reloadPage;

// Says whether the viewer is now someone else.
export async function identify() {
  const { name, role, time } = await get("whoami");
  const isNew = name !== viewer.name || role !== viewer.role;
  Object.assign(viewer, { name, role, clockError: time - Date.now() / 1000 });
  if (isNew) dialog.close();
  return isNew;
}

export const accountBar = () =>
  h(
    "div.account",
    {},
    muted(viewer.name === viewer.role ? viewer.name : `${viewer.name} (${viewer.role})`),
    h("button", { type: "button", onclick: signOut }, "Sign out"),
  );

export function signInForm() {
  const hint = ["Paste a token of this tracker. An admin makes one with ", h("code", {}, "fleetrpc token create NAME")];
  const field = { name: "token", type: "password", placeholder: "Token", "aria-label": "Token" };
  return h(
    "form.card.sign-in",
    { onsubmit: signIn },
    h("h1", {}, "Sign in"),
    h("p.muted", {}, hint, "."),
    h("input", { ...field, required: true, autofocus: true, pattern: "\\s*[ -~]+\\s*" }),
    h("p.refusal"),
    h("button.primary", {}, "Sign in"),
  );
}

async function signIn(event) {
  event.preventDefault();
  const form = event.target;
  try {
    await send("POST", "sign-in", { token: form.token.value.trim() });
    announceChange();
  } catch (error) {
    const message = error.status === 401 ? "The tracker does not accept that token." : error.message;
    form.querySelector(".refusal").textContent = message;
  }
}

async function signOut() {
  try {
    await send("POST", "sign-out");
  } catch (error) {
    if (error.status !== 401) return tell("You are still signed in", `${error.message} Only it can sign you out.`);
  }
  announceChange();
}

function announceChange() {
  otherTabs.postMessage("changed");
  reloadPage();
}
