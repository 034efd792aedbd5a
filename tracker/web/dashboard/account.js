// Signing in and out. All tabs of a browser share one cookie, so any of them can change who the others are.

import { get, reloadPage, send, viewer } from "./api.js";
import { action, dialog, field, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { muted } from "./widgets.js";

const otherTabs = new BroadcastChannel(location.pathname);
otherTabs.onmessage = reloadPage;

// The tracker's own token has no holder's name. In a terminal it goes by the login name, which a browser cannot know.
const CHOSEN_NAME = `fleetrpc name ${location.pathname}`;
const isOnTrackersHost = ["localhost", "127.0.0.1", "[::1]"].includes(location.hostname);

// Says whether the viewer is now someone else.
export async function identify() {
  const { name, role, time, login } = await get("whoami");
  const isNew = name !== viewer.name || role !== viewer.role;
  const hasOwnToken = login !== null;
  const user = (hasOwnToken && (localStorage.getItem(CHOSEN_NAME) || (isOnTrackersHost && login))) || name;
  Object.assign(viewer, { name, user, role, hasOwnToken, clockError: time - Date.now() / 1000 });
  if (isNew) dialog.close();
  return isNew;
}

export const accountBar = () =>
  h(
    "div.account",
    {},
    muted(viewer.user === viewer.role ? viewer.user : `${viewer.user} (${viewer.role})`),
    viewer.hasOwnToken && changeName(),
    h("button", { type: "button", onclick: signOut }, "Sign out"),
  );

const changeName = () =>
  action({
    label: viewer.user === viewer.name ? "Say who you are" : "Change name",
    question: "Which login name do you have in the terminal?",
    fields: () => [
      muted("Whoever uses the tracker's own token goes by that name. It tells which leases and jobs are yours."),
      field("Login name", "user", { required: true, value: viewer.user !== viewer.name && viewer.user }),
    ],
    act({ user }) {
      localStorage.setItem(CHOSEN_NAME, user.trim());
      announceChange();
    },
  });

export function signInForm() {
  const hint = ["Paste a token of this tracker. An admin makes one with ", h("code", {}, "fleetrpc token create NAME")];
  const input = { name: "token", type: "password", placeholder: "Token", "aria-label": "Token" };
  return h(
    "form.card.sign-in",
    { onsubmit: signIn },
    h("h1", {}, "Sign in"),
    h("p.muted", {}, hint, "."),
    h("input", { ...input, required: true, autofocus: true, pattern: "\\s*[ -~]+\\s*" }),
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
