// The parts that the views of a job and of a sweep share.

import { html } from "./dom.js";
import { badge, isolated } from "./format.js";

const MAX_COMMAND_LENGTH = 2000;
export const CURVE_HUES = ["hue-1", "hue-2", "hue-3", "hue-4", "hue-5", "hue-0"];

// As a shell would take it.
const quoted = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

// Each fact is a name and a value. One with no value is left out.
export function heading(kind, { id, name, state }, words, facts) {
  const command = words.map(quoted).join(" ");
  return html(
    "section",
    { "data-key": "heading" },
    html("a", { href: "#" }, "← All jobs"),
    html(
      "h1",
      {},
      html("span", { class: "clipped" }, `${kind} ${id}`, name && [": ", isolated(name)]),
      badge(state),
    ),
    html(
      "pre",
      { class: "command" },
      command.slice(0, MAX_COMMAND_LENGTH),
      command.length > MAX_COMMAND_LENGTH && "…",
    ),
    html(
      "dl",
      { class: "facts" },
      facts.map(
        ([label, value]) => value && html("div", {}, html("dt", {}, label), html("dd", {}, value)),
      ),
    ),
  );
}

export function choices(name, label, values, chosen) {
  const button = (value) =>
    html(
      "button",
      { type: "button", name, value, "aria-pressed": String(value === chosen), "data-key": value },
      value,
    );
  return (
    values.length > 1 &&
    html("div", { class: "buttons", role: "group", "aria-label": label }, values.map(button))
  );
}

export function figure(key, title, legend, ...content) {
  const entries = legend.map(([swatch, text]) =>
    html(
      "span",
      { class: "key" },
      html("span", { class: `swatch ${swatch}` }),
      html("span", {}, text),
    ),
  );
  return html(
    "figure",
    { id: key, class: "card", "data-key": key },
    html(
      "figcaption",
      { class: "heading" },
      html("h2", { class: "clipped" }, title),
      html("span", { class: "keys muted" }, entries),
    ),
    content,
  );
}
