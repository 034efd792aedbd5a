// What a terminal would show of a program's output: colours, and lines that are written over. The result is plain text
// with attributes, and any other escape sequence is dropped.

// biome-ignore-start lint/suspicious/noControlCharactersInRegex: they are what this reads
const PIECE =
  /(?<text>[^\0-\x08\x0a-\x1f\x7f]+)|\x1b\[(?<numbers>[0-?]*)[ -/]*(?<order>[@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\s\S]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2048}\x1b?|[ -/]?)$/;
// biome-ignore-end lint/suspicious/noControlCharactersInRegex: they are what this reads
const MOST_MOVE = 500;

export class Terminal {
  size = 0; // about how many characters it shows
  #lines = [[]]; // each a list of characters with their looks
  #row = 0;
  #column = 0;
  #pen = {};
  #unfinished = {}; // the start of an escape sequence, by stream
  #redrawing = null; // the stream that keeps writing over the cursor's line, as for a progress bar
  #columnAbove = null; // where the other stream has got to in the line above that, if it has not ended that line

  print(entries) {
    for (const { stream, text } of entries) {
      if (this.#redrawing && this.#redrawing !== stream) this.#printAboveCursor(text, stream);
      else this.#print(text, stream);
    }
  }

  // The text in pieces of one look each. A look is the attributes of an element.
  runs() {
    const runs = [{ text: "", look: PLAIN }];
    for (const line of this.#lines) {
      for (const [character, look] of line) {
        if (look !== runs.at(-1).look) runs.push({ text: "", look });
        runs.at(-1).text += character;
      }
      runs.at(-1).text += "\n";
    }
    return runs;
  }

  #print(text, stream) {
    const all = (this.#unfinished[stream] ?? "") + text;
    this.#unfinished[stream] = all.match(UNFINISHED)?.[0] ?? "";
    for (const piece of all.slice(0, all.length - this.#unfinished[stream].length).matchAll(PIECE)) {
      const { text, numbers, order } = piece.groups;
      if (text) this.#write(text, lookOf(this.#pen, stream));
      else this.#obey(order ?? piece[0], order && numbers.split(/[;:]/).map(Number));
      if (piece[0] === "\r" || order === "A" || order === "F") this.#redrawing = stream;
    }
  }

  // A program takes its bar away, prints a line, and draws the bar again. A log does not keep the order between two
  // streams, so that line may come at any time.
  #printAboveCursor(text, stream) {
    const [redrawing, column] = [this.#redrawing, this.#column];
    const below = this.#lines.splice(this.#row);
    if (this.#columnAbove === null) this.#moveTo(this.#lines.length, 0);
    else this.#moveTo(this.#lines.length - 1, this.#columnAbove);
    this.#print(text, stream);
    this.#columnAbove = this.#lines.at(-1).length > 0 ? this.#column : null;
    if (this.#columnAbove === null) this.#eraseFrom(this.#lines.length - 1);
    [this.#redrawing, this.#row, this.#column] = [redrawing, this.#lines.length, column];
    this.#lines.push(...below);
  }

  #write(text, look) {
    const line = this.#lines[this.#row];
    const before = line.length;
    while (line.length < this.#column) line.push([" ", PLAIN]);
    for (const character of text) line[this.#column++] = [character, look];
    this.size += line.length - before;
  }

  #obey(order, numbers = []) {
    const steps = Math.min(numbers[0] || 1, MOST_MOVE);
    const line = this.#lines[this.#row];
    if (order === "\n") this.#moveTo(this.#row + 1, 0);
    else if (order === "\r") this.#column = 0;
    else if (order === "\b" || order === "D") this.#column = Math.max(0, this.#column - steps);
    else if (order === "C") this.#column = Math.min(this.#column + steps, line.length + MOST_MOVE);
    else if (order === "G") this.#column = steps - 1;
    else if (order === "A") this.#moveTo(Math.max(0, this.#row - steps), this.#column);
    else if (order === "B") this.#moveTo(Math.min(this.#lines.length - 1, this.#row + steps), this.#column);
    else if (order === "F") this.#moveTo(Math.max(0, this.#row - steps), 0);
    else if (order === "E") this.#moveTo(Math.min(this.#lines.length - 1, this.#row + steps), 0);
    else if (order === "J" && !numbers[0]) {
      this.size -= line.splice(this.#column).length;
      this.#eraseFrom(this.#row + 1);
    } else if (order === "K" && numbers[0] === 1) line.fill([" ", PLAIN], 0, this.#column + 1);
    else if (order === "K") this.size -= line.splice(numbers[0] === 2 ? 0 : this.#column).length;
    else if (order === "m") this.#pen = penAfter(this.#pen, numbers);
  }

  #eraseFrom(row) {
    for (const line of this.#lines.splice(row)) this.size -= line.length + 1;
  }

  #moveTo(row, column) {
    if (row !== this.#row) this.#columnAbove = null;
    if (row === this.#lines.length) {
      this.#redrawing = null;
      this.#lines.push([]);
      this.size++;
    }
    [this.#row, this.#column] = [row, column];
  }
}

const SWITCHES = {
  1: { bold: true },
  3: { italic: true },
  4: { underlined: true },
  22: { bold: false },
  23: { italic: false },
  24: { underlined: false },
  39: { colour: null },
  49: { background: null },
};

function penAfter(before, codes) {
  let pen = { ...before };
  while (codes.length) {
    const code = codes.shift();
    const [tens, digit] = [Math.floor(code / 10), code % 10];
    const part = { 3: "colour", 9: "colour", 4: "background", 10: "background" }[tens];
    if (code === 0) pen = {};
    else if (code in SWITCHES) Object.assign(pen, SWITCHES[code]);
    else if (part && digit < 8) pen[part] = numberedColour(digit);
    else if (code === 38 || code === 48)
      pen[part] = codes.shift() === 5 ? numberedColour(codes.shift()) : lightened(codes.splice(0, 3));
  }
  return pen;
}

// Of xterm's 256: sixteen named ones, a cube of six levels, and greys.
function numberedColour(number) {
  if (number < 16) return `var(--terminal-${number % 8})`;
  if (number >= 232) return lightened(Array(3).fill(8 + 10 * (number - 232)));
  const levels = [36, 6, 1].map((place) => Math.floor((number - 16) / place) % 6);
  return lightened(levels.map((level) => level && 55 + 40 * level));
}

// Half-way to white, so that even black can be read on the log's dark ground.
const lightened = (parts) => `rgb(${parts.map((part) => Math.round((part + 256) / 2)).join(" ")})`;

const looks = new Map(); // so that equal looks are the same object
const PLAIN = lookOf({}, "stdout");

function lookOf({ colour, background, bold, italic, underlined }, stream) {
  const flags = { stderr: stream === "stderr", bold, italic, underlined };
  const classes = Object.keys(flags).filter((name) => flags[name]);
  const style = background ? `color: var(--terminal); background: ${background}` : colour && `color: ${colour}`;
  const name = `${classes} ${style || ""}`;
  if (!looks.has(name)) looks.set(name, { class: classes.join(" "), style });
  return looks.get(name);
}
