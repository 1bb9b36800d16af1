// An attempt's output as a terminal would leave it. It opens at the end and follows from there.

import { getWindow } from "./api.js";
import { html, onButton, update } from "./dom.js";
import { size } from "./format.js";

// While the reader is at the end, this much is kept. When they are not, fetching waits at the limit.
const KEPT_BYTES = 256 << 10;
const MAX_BYTES = 2 << 20;
const REQUESTS_PER_REFRESH = 4;

// biome-ignore lint/suspicious/noControlCharactersInRegex: a terminal's commands are made of them.
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])/g;
// biome-ignore lint/suspicious/noControlCharactersInRegex: the same.
const CONTROLS = /[\0-\x08\x0b-\x1f\x7f-\x9f]/g;

// A progress bar draws itself again after a carriage return, so only its last form is shown.
const lastForm = (line) => line.slice(line.trimEnd().lastIndexOf("\r") + 1);
const plain = (line) => lastForm(line.replace(ESCAPES, "")).replace(CONTROLS, "");

export class Log {
  #path = "";
  #pieces = [];
  #size = 0;
  #complete = false;
  #wantsEarlier = false;
  #decoders = {};
  #openLine = "";
  #tail = html("span");
  #text = html("pre", { class: "log", tabindex: 0, role: "region", "aria-label": "Log" });
  #above = html("div", { class: "buttons" });
  root = html("div", {}, this.#above, this.#text);

  constructor(refreshNow) {
    onButton(this.root, () => {
      this.#wantsEarlier = true;
      refreshNow();
    });
  }

  // `ended`: the attempt had ended before this call. False while there is more to fetch at once.
  async refresh(job, worker, ended) {
    const path = `jobs/${job}/${worker}/log`;
    if (path !== this.#path) await this.#openAtEnd(path);
    if (this.#wantsEarlier) await this.#addEarlier();
    let caughtUp = this.#complete;
    for (let request = 0; !caughtUp && request < REQUESTS_PER_REFRESH; request++) {
      if (!this.#isAtEnd() && this.#held() > MAX_BYTES) {
        caughtUp = true;
        break;
      }
      const piece = await getWindow(`${path}?from=${this.#pieces.at(-1).end}`);
      await this.#addLater(piece);
      caughtUp = piece.end >= piece.size || piece.end === piece.start;
      this.#complete = caughtUp && ended;
    }
    const before = this.#pieces[0].start;
    update(
      this.#above,
      before > 0 && [
        html("button", { type: "button", name: "earlier" }, "Show earlier"),
        html("span", { class: "muted" }, `${size(before)} of ${size(this.#size)} is above.`),
      ],
    );
    return caughtUp;
  }

  #held() {
    return this.#pieces.at(-1).end - this.#pieces[0].start;
  }

  #isAtEnd() {
    return this.#text.scrollHeight - this.#text.scrollTop - this.#text.clientHeight < 8;
  }

  async #openAtEnd(path) {
    const piece = await getWindow(path);
    this.#path = path;
    this.#pieces = [piece];
    this.#size = piece.size;
    this.#complete = false;
    this.#redraw();
    this.#text.scrollTop = this.#text.scrollHeight;
  }

  async #addEarlier() {
    this.#wantsEarlier = false;
    this.#pieces.unshift(await getWindow(`${this.#path}?to=${this.#pieces[0].start}`));
    const height = this.#text.scrollHeight;
    this.#redraw();
    // The end of what is new, above what was first.
    this.#text.scrollTop = this.#text.scrollHeight - height - this.#text.clientHeight / 2;
  }

  async #addLater(piece) {
    this.#size = piece.size;
    if (piece.end === piece.start) return;
    const following = this.#isAtEnd();
    // No browser keeps up with a job that floods its log.
    if (following && piece.size - piece.end > KEPT_BYTES) return this.#openAtEnd(this.#path);
    this.#pieces.push(piece);
    if (following && this.#held() > 2 * KEPT_BYTES) {
      while (this.#held() > KEPT_BYTES) this.#pieces.shift();
      this.#redraw();
    } else {
      this.#write(piece);
    }
    if (following) this.#text.scrollTop = this.#text.scrollHeight;
  }

  #redraw() {
    this.#decoders = {};
    this.#openLine = "";
    this.#tail.textContent = "";
    this.#text.replaceChildren(this.#tail);
    for (const piece of this.#pieces) this.#write(piece);
  }

  #write(piece) {
    for (const { stream, data } of piece.chunks) {
      // A character may be split between two chunks of its stream.
      this.#decoders[stream] ??= new TextDecoder();
      const text = this.#decoders[stream].decode(data, { stream: true });
      if (stream === "notice" && this.#openLine) this.#addText(this.#tail.className, "\n");
      this.#addText(stream, text);
    }
    this.#tail.textContent = plain(this.#openLine);
  }

  #addText(stream, text) {
    const lines = (this.#openLine + text).split("\n");
    this.#openLine = lastForm(lines.pop());
    this.#tail.className = stream;
    if (lines.length === 0) return;
    this.#tail.before(html("span", { class: stream }, `${lines.map(plain).join("\n")}\n`));
  }
}
