// Addresses are relative, so the dashboard works under any prefix that a proxy gives it.

const READ_MS = 30000;
const MOST_ROWS = 1000;
const IDS_IN_AN_ADDRESS = 100;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Unreachable extends Error {
  message = "The tracker cannot be reached.";
}

// `name` is the token's. `user` is the name on the viewer's leases and jobs, which differs for the tracker's own token.
export const viewer = { name: "", user: "", role: "", hasOwnToken: false, clockError: 0 };

export const now = () => Date.now() / 1000 + viewer.clockError;

export function queryOf(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value || value === 0)).toString();
  return text && `?${text}`;
}

export const pathOf = (parts, parameters = {}) =>
  `api/v1/${[parts].flat().map(encodeURIComponent).join("/")}${queryOf(parameters)}`;

export async function send(method, path, { body, token, signal } = {}) {
  const headers = { "X-Requested-With": "fleetrpc", ...(token && { Authorization: `Bearer ${token}` }) };
  let response, answer;
  try {
    response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal });
    answer = await response.json(); // which a proxy's error page is not
  } catch {
    throw new Unreachable();
  }
  if (!response.ok) throw new Refusal(response.status, answer.message);
  return answer;
}

let reads = new AbortController();

export const get = (parts, parameters) =>
  send("GET", pathOf(parts, parameters), { signal: AbortSignal.any([reads.signal, AbortSignal.timeout(READ_MS)]) });

// A browser has only six connections to a server, so a page that was left must not keep any.
export function abandonReads() {
  reads.abort();
  reads = new AbortController();
}

// Every item of a list, however many pages that takes.
export async function getAll(list, parameters) {
  const items = new Map(); // by id, since new items push others onto the next page
  for (let offset = 0, total = 1; offset < total; offset += MOST_ROWS) {
    const page = await get(list, { ...parameters, offset, limit: MOST_ROWS });
    for (const item of page.items) items.set(item.id, item);
    total = page.total;
  }
  return [...items.values()];
}

// The jobs that have these ids, and still exist.
export async function jobsWithIds(ids) {
  const jobs = [];
  for (let start = 0; start < ids.length; start += IDS_IN_AN_ADDRESS)
    jobs.push(...(await getAll("jobs", { id: ids.slice(start, start + IDS_IN_AN_ADDRESS) })));
  return jobs;
}

export const knownKeys = async () => Object.keys((await get("summary", { limit: 0 })).keys);

const recent = new Map();

// For answers that can be costly. One is reused for fifty times as long as it took, but at most for `seconds`.
export async function sparingly(seconds, name, fetchIt) {
  if (!(recent.get(name)?.until > Date.now())) {
    const start = Date.now();
    const answer = await fetchIt();
    recent.set(name, { answer, until: Date.now() + Math.min(1000 * seconds, 50 * (Date.now() - start)) });
  }
  return recent.get(name).answer;
}

export const reloadPage = () => dispatchEvent(new Event("fleetchange"));
