// A job's log: its end at first, then what is added, and earlier parts when they are asked for.

import { get, pathOf, reloadPage } from "./api.js";
import { h, update } from "./dom.js";
import { Terminal } from "./terminal.js";
import { card, empty, muted } from "./widgets.js";

const PART_BYTES = 256 * 1024;
const MOST_PARTS = 16; // in one go: a progress bar can fill many, and leave one line
const ENOUGH_CHARACTERS = 20_000;
const MOST_CHARACTERS = 600_000; // after which a growing log is cut back to its end

class Log {
  entries = [];
  terminal = new Terminal();
  start = null;
  end = 0;
  isComplete = false;
  isReadBack = false;
  wanted = ENOUGH_CHARACTERS;
  element = null;
  drawn = {};

  constructor(id, attempt) {
    this.read = (range) => get(["jobs", id, "logs"], { attempt, ...range });
  }

  get isFollowed() {
    const { element } = this;
    return !element?.isConnected || element.scrollHeight - element.scrollTop - element.clientHeight < 4;
  }

  // While its reader is further up, a log only grows, and so must stop somewhere.
  get isPaused() {
    return !this.isComplete && !this.isFollowed && this.terminal.size > MOST_CHARACTERS;
  }

  // One update adds to the start or to the end. With both, the reader's place could not be found again.
  async update() {
    if (!(this.isComplete || this.isPaused || (this.element && this.wanted))) await this.readNew();
    const wanted = this.wanted;
    this.wanted = 0;
    for (let parts = 0; parts < MOST_PARTS && this.start > 0 && this.terminal.size < wanted; parts++) {
      const part = await this.read({ before: this.start, last: PART_BYTES });
      this.show(part.start, part.entries.concat(this.entries));
    }
  }

  async readNew() {
    const part = await this.read({ offset: this.end, last: this.isFollowed && PART_BYTES });
    const hasGap = this.start === null || part.start > this.end;
    const isTooLong = part.entries.length > 0 && !this.isReadBack && this.terminal.size > MOST_CHARACTERS;
    if (this.isFollowed && (hasGap || isTooLong)) {
      this.show(part.start, part.entries);
      this.wanted = ENOUGH_CHARACTERS;
    } else if (hasGap) {
      return; // the reader has just scrolled up, so the next update reads on from `end`
    } else {
      this.entries = this.entries.concat(part.entries);
      this.terminal.print(part.entries);
    }
    Object.assign(this, { end: part.offset, isComplete: part.complete });
  }

  draw(element) {
    const { start, end } = this;
    if (element === this.element && start === this.drawn.start && end === this.drawn.end) return;
    const staysAtEnd = element !== this.element || this.isFollowed;
    const fromEnd = element.scrollHeight - element.scrollTop;
    const runs = this.terminal.runs().map(({ text, look }) => h("span", look, text));
    update(element, [h("pre", {}, runs)]);
    if (staysAtEnd) element.scrollTop = element.scrollHeight;
    else if (start < this.drawn.start) element.scrollTop = element.scrollHeight - fromEnd;
    Object.assign(this, { element, drawn: { start, end } });
  }

  show(start, entries) {
    Object.assign(this, { start, entries, terminal: new Terminal() });
    this.terminal.print(entries);
  }

  readBack() {
    Object.assign(this, { wanted: this.terminal.size + ENOUGH_CHARACTERS, isReadBack: true });
    reloadPage();
  }
}

let shown = {};

export async function logCard(job, attempt) {
  // An id can be used again, and so can the number of an attempt that never started.
  const identity = [job.id, job.submitted, attempt, job.attempts[attempt - 1]?.lease].join();
  const log = shown.identity === identity ? shown.log : new Log(job.id, attempt);
  shown = {}; // so that a page that is opened meanwhile does not update the same one
  try {
    await log.update();
  } finally {
    shown = { identity, log };
  }
  const address = pathOf(["jobs", job.id, "log.txt"], { attempt });
  const controls = log.end > 0 && [
    log.isPaused && muted("It goes on when you scroll to its end."),
    log.start > 0 && h("button", { type: "button", onclick: () => log.readBack() }, "Show earlier"),
    h("a", { href: address, download: `${job.id}-${attempt}.log` }, "Download"),
  ];
  return card(
    job.attempts.length > 1 ? `Log of attempt ${attempt}` : "Log",
    h("span.buttons", { "data-live": !log.isComplete && job.state !== "queued" }, controls),
    log.end > 0
      ? h("div.log", { tabindex: 0, "data-draws-itself": true, ondraw: (element) => log.draw(element) })
      : empty(log.isComplete ? "Nothing was printed." : "Nothing was printed so far."),
  );
}
