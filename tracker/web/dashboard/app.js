// Choosing the page, and keeping it live.
//
// A page is an async function that fetches its data and gives its elements. It runs again when the tracker's tick says
// that something has changed, and at every tick while it has an element marked `data-live`.

import { accountBar, identify, signInForm } from "./account.js";
import { abandonReads, pathOf, Refusal, Unreachable, viewer } from "./api.js";
import { showFilters } from "./controls.js";
import { dialog } from "./dialogs.js";
import { h, update } from "./dom.js";
import { dateAndTime } from "./format.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { lease, leases } from "./leases.js";
import { overview } from "./overview.js";
import { queue } from "./queue.js";
import { timeline } from "./timeline.js";
import { tokens } from "./tokens.js";
import { usage } from "./usage.js";
import { advanceTimers, card, empty, href, link, stackWideTables } from "./widgets.js";
import { worker } from "./worker.js";
import { workers } from "./workers.js";

// A page is loaded again no sooner than `pause`, and no later than `stale`, since readings change without an event.
const USUAL = { pause: 0, stale: 5000 };
const PAGES = new Map([
  ["", { title: "Overview", list: overview, stale: 60000 }],
  ["workers", { title: "Workers", list: workers, one: worker }],
  ["timeline", { title: "Timeline", list: timeline, pause: 4000 }],
  ["queue", { title: "Queue", list: queue }],
  ["leases", { title: "Leases", list: leases, one: lease }],
  ["jobs", { title: "Jobs", list: jobs, one: job, stale: 20000 }],
  ["usage", { title: "Usage", list: usage, pause: 20000, stale: 20000 }],
  ["tokens", { title: "Tokens", list: tokens, role: "admin" }],
]);
const SILENCE_MS = 4000;

const main = document.querySelector("main");
const live = { source: null, heardAt: 0, changes: null, isLost: false };
const view = { path: null, loading: null, isDue: false, loadedAt: 0 };

function route() {
  const url = new URL(location.hash.slice(1).replace(/^\/*/, "/"), "http://page");
  const [section, item] = url.pathname.slice(1).split("/");
  return { path: url.pathname, section, page: PAGES.get(section), item, query: Object.fromEntries(url.searchParams) };
}

function navigate() {
  const { path, query } = route();
  abandonReads();
  if (path !== view.path) main.replaceChildren();
  Object.assign(view, { path, loading: null, loadedAt: 0 });
  showFilters(query);
  drawFrame();
  refresh();
}

async function refresh() {
  view.isDue = Boolean(view.loading);
  if (view.loading) return;
  const loading = loadPage();
  view.loading = loading;
  const content = await loading.catch((error) => loading === view.loading && explain(error));
  if (loading !== view.loading) return; // the user has gone to another page
  view.loading = null;
  if (content) {
    update(main, [content]);
    stackWideTables();
    view.loadedAt = Date.now();
  } else if (!view.loadedAt) main.replaceChildren();
  drawFrame();
  if (view.isDue) await refresh();
}

async function loadPage() {
  if ((await identify()) || live.isLost) listen();
  const { page, item, query } = route();
  const load = item ? page?.one : page?.list;
  return load ? load(query, item && decodeURIComponent(item)) : problem("There is no such page.");
}

// What to show in place of the page. Nothing, if what is there should stay.
function explain(error) {
  if (error instanceof Unreachable) {
    live.isLost = true;
    return null;
  }
  if (error.status === 401) {
    Object.assign(viewer, { name: "", role: "" });
    dialog.close();
    live.isLost = false;
    live.source?.close();
    return signInForm();
  }
  if (!(error instanceof Refusal || error instanceof URIError)) reportError(error);
  return problem(error.message);
}

function problem(message) {
  const { section, page } = route();
  return card("", "", empty(message), page && link(section, {}, `Back to ${page.title}`));
}

function listen() {
  live.source?.close();
  Object.assign(live, { heardAt: Date.now(), isLost: false });
  if (document.hidden) return; // browsers allow only six connections to a server
  live.source = new EventSource(pathOf("events", { type: "tick" }));
  live.source.addEventListener("tick", (event) => {
    const { changes } = JSON.parse(event.data);
    const { pause, stale } = { ...USUAL, ...route().page };
    const age = Date.now() - view.loadedAt;
    const hasNews = changes !== live.changes || main.querySelector("[data-live]");
    live.heardAt = Date.now();
    if (age > stale || (hasNews && age > pause)) {
      live.changes = changes;
      refresh();
    }
  });
}

function eachSecond() {
  if (document.hidden || !(viewer.role || live.isLost)) return;
  if (!live.isLost && Date.now() - live.heardAt < SILENCE_MS) return advanceTimers();
  live.isLost = true;
  drawFrame();
  if (!view.loading) refresh();
}

function drawFrame() {
  const { section, page, item } = route();
  const tab = ([name, { title, role = viewer.role }]) =>
    role === viewer.role && h("a", { href: href(name), "aria-current": name === section && "page" }, title);
  const brand = h("a.brand", { href: href("") }, h("img", { src: "dashboard/icon.svg", alt: "" }), "fleetrpc");
  update(document.querySelector("header"), [
    brand,
    viewer.role && [h("nav", { "aria-label": "Sections" }, [...PAGES].map(tab)), accountBar()],
  ]);
  const asOf = view.loadedAt ? ` This is how things stood on ${dateAndTime(view.loadedAt / 1000)}.` : "";
  update(document.querySelector("#notice"), [live.isLost && h("p", {}, `Lost the tracker; trying again.${asOf}`)]);
  document.querySelector("#loading").hidden = view.loadedAt > 0 || live.isLost;
  document.body.classList.toggle("stale", live.isLost);
  document.title = `${item || page?.title || "Not found"} · fleetrpc`;
}

addEventListener("hashchange", navigate);
let width = innerWidth;
addEventListener("resize", () => {
  if (width !== innerWidth) stackWideTables({ afresh: true }); // a phone's height changes as it scrolls
  width = innerWidth;
});
addEventListener("fleetchange", refresh);
document.addEventListener("visibilitychange", () => {
  if (viewer.role) listen();
  if (!document.hidden) refresh();
});
setInterval(eachSecond, 1000);
navigate();
