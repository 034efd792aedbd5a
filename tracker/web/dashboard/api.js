// Addresses are relative, so the dashboard works under any prefix that a proxy gives it.

const READ_MS = 30000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Unreachable extends Error {
  message = "The tracker cannot be reached.";
}

export const viewer = { name: "", role: "", clockError: 0 };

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

export const knownKeys = async () => Object.keys((await get("summary", { limit: 0 })).keys);

const recent = new Map();

// For answers that are costly and change slowly. `fetchIt` runs again once its last answer is `seconds` old.
export async function atMostEvery(seconds, name, fetchIt) {
  if (!(recent.get(name)?.until > Date.now()))
    recent.set(name, { answer: await fetchIt(), until: Date.now() + seconds * 1000 });
  return recent.get(name).answer;
}

export const reloadPage = () => dispatchEvent(new Event("fleetchange"));
