const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

// In its two largest units.
export function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 1) return seconds > 0 ? `${Math.round(seconds * 1000)} ms` : "0 s";
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  const first = UNITS.findIndex(([, length]) => whole >= length);
  const [[unit, length], [smallerUnit, smallerLength] = []] = UNITS.slice(first);
  const rest = Math.floor((whole % length) / smallerLength);
  return `${Math.floor(whole / length)} ${unit}${rest ? ` ${rest} ${smallerUnit}` : ""}`;
}

function formatter(options) {
  const { format } = new Intl.DateTimeFormat([], { hourCycle: "h23", ...options });
  return (moment) => format(moment * 1000);
}

const [DAY, MINUTE] = [
  { month: "short", day: "numeric" },
  { hour: "2-digit", minute: "2-digit" },
];
export const timeOfDay = formatter(MINUTE);
export const dateAndTime = formatter({ ...DAY, ...MINUTE });
export const exactTime = formatter({ year: "numeric", ...DAY, ...MINUTE, second: "2-digit" });
export const date = formatter(DAY);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export const rounded = (number) => number.toLocaleString([], { maximumFractionDigits: 1 });

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const command = (args) =>
  args.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

const TONES = {
  good: ["free", "in service", "succeeded", "released", "exited", "ended"],
  active: ["busy", "preparing", "running", "held"],
  warn: ["cooling", "drained", "timeout", "idle", "limit", "revoked", "abandoned", "unconfirmed", "out of touch"],
  bad: ["quarantined", "failed", "crashed", "lost", "unfit", "error", "disconnected", "incompatible", "stopped"],
};

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "quiet";

// One word for how a lease stands. It can end as it should although its command has failed.
export function leaseState({ outcome, failure, unconfirmed_since, held }) {
  if (outcome) return failure && toneOf(outcome) === "good" ? "failed" : outcome;
  if (unconfirmed_since) return "unconfirmed";
  return held ? "held" : "running";
}
