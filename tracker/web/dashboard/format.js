import { now } from "./api.js";

export function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.floor(seconds / 86400)} d`;
}

export const since = (moment) => (now() - moment < 1 ? "0 s" : duration(now() - moment));

export const ago = (moment) => `${since(moment)} ago`;

export function clock(moment, span = 0) {
  const options =
    span > 2 * 86400 ? { month: "short", day: "numeric" } : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return new Date(moment * 1000).toLocaleString([], options);
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export const command = (args) =>
  args.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

const TONES = {
  good: ["free", "succeeded", "released", "exited", "ended"],
  active: ["busy", "preparing", "running"],
  warn: ["cooling", "drained", "timeout", "idle", "limit", "revoked", "abandoned"],
  bad: ["quarantined", "failed", "crashed", "lost", "unfit", "error", "disconnected", "incompatible", "stopped"],
};

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "quiet";

export const FAILURES = [...TONES.warn, ...TONES.bad];
