// Addresses are relative, so the dashboard works under any prefix that a proxy gives it.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const viewer = { name: "", role: "", clockError: 0 };

export const now = () => Date.now() / 1000 + viewer.clockError;

export function queryOf(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value || value === 0)).toString();
  return text && `?${text}`;
}

export async function send(method, path, { body, token } = {}) {
  const headers = { "X-Requested-With": "fleetrpc", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, {
    method,
    headers,
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(10000),
  });
  if (response.status >= 500) throw new Error(response.statusText);
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer.message);
  return answer;
}

export const pathOf = (...parts) => `api/v1/${parts.map(encodeURIComponent).join("/")}`;

export const get = (path, parameters = {}) => send("GET", pathOf(...[path].flat()) + queryOf(parameters));

const recent = new Map();

// For answers that are costly and change slowly. `fetchIt` runs again once its last answer is `seconds` old.
export async function atMostEvery(seconds, name, fetchIt) {
  if (!(recent.get(name)?.until > Date.now()))
    recent.set(name, { answer: await fetchIt(), until: Date.now() + seconds * 1000 });
  return recent.get(name).answer;
}
