// Sizes, times and the small pieces that both views share.

import { now } from "./api.js";
import { html } from "./dom.js";

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export function size(bytes) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const value = bytes / 1024 ** power;
  return `${Number(value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0))}\u00a0${UNITS[power]}`;
}

export function duration(milliseconds) {
  const seconds = Math.floor(Math.max(0, milliseconds) / 1000);
  if (seconds < 1) return `${Math.max(0, Math.round(milliseconds))}ms`;
  if (seconds < 60) return `${seconds}s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes}m\u00a0${seconds % 60}s`;
  const hours = Math.floor(minutes / 60);
  if (hours < 24) return `${hours}h\u00a0${minutes % 60}m`;
  return `${Math.floor(hours / 24)}d\u00a0${hours % 24}h`;
}

export function number(value) {
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return value.toLocaleString("en");
  const extreme = Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6;
  return extreme ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const count = (many, noun) => `${number(many)} ${noun}${many === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`;

// In milliseconds. One that is alive ends now.
export function spanOf(attempt) {
  const start = Date.parse(attempt.start_time);
  return [start, Math.max(start, attempt.end_time ? Date.parse(attempt.end_time) : now())];
}

export function lengthOf(attempt) {
  const [start, end] = spanOf(attempt);
  return duration(end - start);
}

export function ago(time) {
  const text = `${duration(Math.max(1000, now() - Date.parse(time)))} ago`;
  return html("time", { datetime: time, title: new Date(time).toLocaleString() }, text);
}

// The host's memory, and then each GPU's.
export function usesOf(attempt) {
  const host = {
    id: "host",
    used_bytes: attempt.host_bytes,
    peak_bytes: attempt.peak_host_bytes,
    budget_bytes: attempt.host_budget_bytes,
    budget_source: attempt.host_budget_source,
  };
  return [host, ...attempt.devices];
}

export function outcomeOf(attempt) {
  if (!attempt.end_time) return { word: "running", tone: "running" };
  if (attempt.cause === "none") return { word: "succeeded", tone: "succeeded" };
  const blameless = ["cancelled", "preempted"].includes(attempt.cause);
  return { word: attempt.cause, tone: blameless ? "cancelled" : "failed" };
}

export const badge = (word, tone = word) => html("span", { class: `badge ${tone}` }, word);

// A job keeps its colour wherever it is shown.
export const hueOf = (id) => (id ? `hue-${id % 6}` : "hue-unknown");

// A user's text may not turn the text around it right to left.
export const isolated = (text) => html("bdi", {}, text);

export const titleOf = (job) => job.name || job.spec.command.join(" ");

export const jobLink = (id, ...content) => html("a", { href: `#job=${id}` }, content);

// What a job has shown of its progress, as names and values. Empty if it has shown nothing.
export function progressOf(job) {
  const progress = job.attempts.findLast((attempt) => attempt.progress)?.progress ?? {};
  const { epoch, total_epochs, step, total_steps, loss, time_left, epoch_only } = progress;
  const outOf = (done, total) =>
    done !== undefined && `${number(done)}${total > 0 ? ` of ${number(total)}` : ""}`;
  return [
    ["epoch", outOf(epoch, total_epochs)],
    ["step", outOf(step, total_steps)],
    // JSON has null for a number that is not finite.
    ["loss", loss !== undefined && (loss === null ? "not finite" : number(loss))],
    [
      epoch_only ? "left in the epoch" : "time left",
      time_left !== undefined && duration(1000 * Math.max(1, time_left)),
    ],
  ].filter(([, value]) => value);
}
