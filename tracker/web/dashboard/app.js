// Signing in, choosing the page, and keeping it live.
//
// A page is an async function that fetches its data and gives a function that draws it. Drawing is repeated
// every second, so that ages run; fetching, when the tracker's tick says that something has changed.

import { get, pathOf, Refusal, send, viewer } from "./api.js";
import { h, update } from "./dom.js";
import { clock } from "./format.js";
import { job, jobs } from "./jobs.js";
import { overview } from "./overview.js";
import { queue } from "./queue.js";
import { card, empty, href } from "./widgets.js";
import { timeline, worker, workers } from "./workers.js";

const PAGES = new Map([
  ["", { title: "Overview", list: overview }],
  ["workers", { title: "Workers", list: workers, one: worker }],
  ["timeline", { title: "Timeline", list: timeline, pause: 4000 }],
  ["queue", { title: "Queue", list: queue }],
  ["jobs", { title: "Jobs", list: jobs, one: job }],
]);
const SILENCE_MS = 4000;
const STALE_MS = 4000; // readings change without an event

const live = { source: null, heardAt: Date.now(), changes: null, isLost: false };
const view = { draw: () => [], fetchedAt: 0, isFetching: false, isDue: false };

function route() {
  const url = new URL(location.hash.slice(1).replace(/^\/*/, "/"), "http://page");
  const [section, item] = url.pathname.slice(1).split("/");
  return { section, page: PAGES.get(section), item, query: Object.fromEntries(url.searchParams) };
}

async function refresh() {
  view.isDue = view.isFetching;
  if (view.isFetching) return;
  view.isFetching = true;
  const address = location.hash;
  const draw = await load();
  view.isFetching = false;
  if (draw && address === location.hash) Object.assign(view, { draw, fetchedAt: Date.now() });
  paint();
  if (view.isDue) await refresh();
}

async function load() {
  try {
    if (!viewer.role || live.isLost) {
      const me = await get("whoami");
      Object.assign(viewer, { name: me.name, role: me.role, clockError: me.time - Date.now() / 1000 });
      listen();
    }
    const { page, item, query } = route();
    const fetchPage = item ? page?.one : page?.list;
    return fetchPage
      ? await fetchPage(query, item && decodeURIComponent(item))
      : () => card("", "", empty("There is no such page."));
  } catch (error) {
    if (error.status === 401) {
      viewer.role = "";
      live.isLost = false;
      live.source?.close();
      return signInForm;
    }
    if (error instanceof Refusal || error instanceof URIError) return () => card("", "", empty(error.message));
    live.isLost = true;
    return null;
  }
}

function listen() {
  live.source?.close();
  live.source = new EventSource(`${pathOf("events")}?type=tick`);
  Object.assign(live, { heardAt: Date.now(), isLost: false });
  live.source.addEventListener("tick", (event) => {
    const { changes } = JSON.parse(event.data);
    const { page, section, item } = route();
    const age = Date.now() - view.fetchedAt;
    const hasNews = changes !== live.changes || (section === "jobs" && item);
    live.heardAt = Date.now();
    if (age > STALE_MS || (hasNews && age > (page?.pause ?? 0))) {
      live.changes = changes;
      refresh();
    }
  });
}

function watch() {
  if (document.hidden || !(viewer.role || live.isLost)) return;
  live.isLost ||= Date.now() - live.heardAt > SILENCE_MS;
  paint();
  if (live.isLost && !view.isFetching) refresh();
}

function paint() {
  const { section, page, item } = route();
  const tab = ([name, { title }]) => h("a", { href: href(name), "aria-current": name === section && "page" }, title);
  const account = [
    h("span.muted", {}, viewer.name === viewer.role ? viewer.name : `${viewer.name} (${viewer.role})`),
    h("button", { type: "button", onclick: signOut }, "Sign out"),
  ];
  const brand = h("a.brand", { href: href("") }, h("img", { src: "dashboard/icon.svg", alt: "" }), "fleetrpc");
  update(document.querySelector("header"), [
    brand,
    viewer.role && [h("nav", { "aria-label": "Sections" }, [...PAGES].map(tab)), h("div.account", {}, account)],
  ]);
  const asOf = view.fetchedAt ? ` This is how things stood at ${clock(view.fetchedAt / 1000)}.` : "";
  update(document.querySelector("#notice"), [live.isLost && h("p", {}, `Lost the tracker; trying again.${asOf}`)]);
  update(document.querySelector("main"), [view.draw()]);
  document.body.classList.toggle("stale", live.isLost);
  document.title = `${item || page?.title || "Not found"} · fleetrpc`;
}

function signInForm(refusal) {
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      await send("POST", "sign-in", { token: new FormData(event.target).get("token").trim() });
      await refresh();
    } catch (error) {
      view.draw = () => signInForm(error.status === 403 ? error.message : "The tracker does not accept that token.");
      paint();
    }
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", {}, "Sign in"),
    h(
      "p.muted",
      {},
      "Paste a token of this tracker. An admin makes one with ",
      h("code", {}, "fleetrpc token create NAME"),
      ".",
    ),
    h("input", {
      name: "token",
      type: "password",
      placeholder: "Token",
      "aria-label": "Token",
      required: true,
      autofocus: true,
    }),
    h("p.refusal", {}, refusal),
    h("button.primary", {}, "Sign in"),
  );
}

async function signOut() {
  await send("POST", "sign-out");
  await refresh();
}

addEventListener("hashchange", refresh);
addEventListener("fleetchange", refresh);
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return live.source?.close(); // browsers allow only six connections to a server
  if (viewer.role) listen();
});
setInterval(watch, 1000);
refresh();
