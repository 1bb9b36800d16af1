// The devices, and the jobs that run, wait and have ended.

import { getJson, now } from "./api.js";
import { deviceCard } from "./devices.js";
import { html, onButton, update } from "./dom.js";
import {
  ago,
  badge,
  count,
  duration,
  hueOf,
  isolated,
  jobLink,
  lengthOf,
  number,
  outcomeOf,
  percent,
  progressOf,
  sentence,
  size,
  titleOf,
  usesOf,
} from "./format.js";

// Nothing announces that a job has been removed.
const ENDED_LIFETIME_MS = 30_000;

const lastAttempt = (job) => job.attempts.at(-1);

function meter(job, uses) {
  if (uses.length === 0) return html("span", { class: "muted" }, "none");
  const used = uses.reduce((sum, use) => sum + use.used_bytes, 0);
  const budget = uses.reduce((sum, use) => sum + use.budget_bytes, 0);
  return [
    `${size(used)} of ${size(budget)}`,
    uses.length > 1 && html("span", { class: "muted" }, ` on ${uses.length}`),
    html(
      "div",
      { class: `meter tenant ${hueOf(job.id)}` },
      html("span", { style: `width: ${percent(used, budget)}` }),
    ),
  ];
}

function runningColumns(jobs) {
  const onGpus = jobs.some((job) => lastAttempt(job).devices.length > 0);
  const standing = (job) =>
    progressOf(job)
      .map(([name, value]) => `${name} ${value}`.replaceAll(" ", "\u00a0"))
      .join(", ");
  const progress = (job) =>
    job.wait_reason
      ? html("span", { class: "waiting" }, sentence(job.wait_reason))
      : [
          `Attempt ${lastAttempt(job).number}`,
          job.attempts.length > 1 && `, after ${outcomeOf(job.attempts.at(-2)).word}`,
          standing(job) && html("div", { class: "muted" }, sentence(standing(job))),
        ];
  return [
    ["Status", "wide", progress],
    onGpus && ["GPU memory", "memory", (job) => meter(job, lastAttempt(job).devices)],
    ["Host memory", "memory", (job) => meter(job, usesOf(lastAttempt(job)).slice(0, 1))],
    ["Running", "time", (job) => lengthOf(lastAttempt(job))],
  ];
}

const queuedAt = (job) => Date.parse(lastAttempt(job)?.end_time ?? job.submit_time);

const QUEUE_COLUMNS = [
  ["Why it waits", "wide", (job) => sentence(job.wait_reason)],
  ["Priority", "time", (job) => job.spec.priority],
  ["Waiting", "time", (job) => duration(now() - queuedAt(job))],
];

const ENDED_COLUMNS = [
  ["Outcome", "wide", (job) => [badge(job.state), " ", job.state !== "succeeded" && job.summary]],
  ["Attempts", "time", (job) => lastAttempt(job)?.number ?? 0],
  ["Ended", "time", (job) => ago(job.end_time)],
];

function table(name, jobs, columns) {
  const cell = (job, [title, kind, content]) =>
    html("td", { class: kind, "data-title": title }, content(job));
  const row = (job) =>
    html(
      "tr",
      { "data-key": job.id },
      html(
        "th",
        { scope: "row", class: "clipped", title: titleOf(job) },
        job.spec.run && [jobLink(job.spec.run.group, job.spec.run.group), " · "],
        jobLink(job.id, html("span", { class: "id" }, job.id), " ", isolated(titleOf(job))),
      ),
      columns.map((column) => cell(job, column)),
    );
  const heads = [["Job", "job"], ...columns].map(([title, kind]) =>
    html("th", { scope: "col", class: kind }, title),
  );
  return html(
    "div",
    { class: "card table" },
    html(
      "table",
      { "aria-label": name },
      html("thead", {}, html("tr", {}, heads)),
      html("tbody", {}, jobs.map(row)),
    ),
  );
}

export class Overview {
  period = 2000;
  title = "";
  root = html("div");
  #state;
  #ended;
  #endedAsOf = {};
  // The tokens of the pages of ended jobs that the reader has gone back through.
  #pages = [];

  constructor(refreshNow) {
    onButton(this.root, (name) => {
      if (name === "newer") this.#pages.pop();
      const next = this.#ended.next_page_token;
      if (name === "older" && next && next !== this.#pages.at(-1)) this.#pages.push(next);
      refreshNow();
    });
  }

  async refresh() {
    const state = await getJson("overview");
    const page = this.#pages.at(-1) ?? "";
    const { key, time } = this.#endedAsOf;
    if (key !== `${state.endings} ${page}` || Date.now() - time > ENDED_LIFETIME_MS) {
      this.#ended = await getJson(`ended?page=${encodeURIComponent(page)}`);
      this.#endedAsOf = { key: `${state.endings} ${page}`, time: Date.now() };
    }
    this.#state = state;
    this.draw();
  }

  draw() {
    if (!this.#state) return;
    const { server, devices, running, queued, running_count, queued_count } = this.#state;
    const others = server.running_jobs + server.queued_jobs - running_count - queued_count;
    const facts = [
      `${server.executor} executor`,
      `up ${duration(now() - Date.parse(server.start_time))}`,
      `version ${server.version}`,
      !server.admin && others > 0 && `other users have ${count(others, "job")}`,
    ];
    update(
      this.root,
      html("h1", { class: "unseen" }, "Overview"),
      server.draining &&
        html("p", { class: "callout queued" }, "The server is draining: it starts nothing more."),
      html(
        "section",
        { "data-key": "devices" },
        html(
          "div",
          { class: "heading" },
          html("h2", {}, "Devices"),
          html("span", { class: "muted" }, "Solid is in use; pale is the rest of a job's budget."),
        ),
        html(
          "div",
          { class: "grid" },
          devices.map((device) => deviceCard(device, running, server.cpus)),
        ),
      ),
      this.#jobs("Running", running, running_count, runningColumns(running), [
        "Nothing is running. Start a job with ",
        html("code", {}, "trainshed run -- python train.py"),
      ]),
      this.#jobs("Queue", queued, queued_count, QUEUE_COLUMNS, "Nothing is waiting."),
      this.#jobs("Ended", this.#ended.jobs, 0, ENDED_COLUMNS, "No job has ended."),
      (this.#pages.length > 0 || this.#ended.next_page_token) && this.#pager(),
      html("footer", { class: "muted" }, sentence(facts.filter(Boolean).join(" · "))),
    );
  }

  #jobs(name, jobs, total, columns, whenEmpty) {
    const { admin, address, user } = this.#state.server;
    const shared = admin && (address || jobs.some((job) => job.owner !== user));
    const owner = shared && ["Owner", "owner clipped", (job) => job.owner];
    return html(
      "section",
      { id: name.toLowerCase(), "data-key": name },
      html(
        "div",
        { class: "heading" },
        html("h2", {}, name, " ", total > 0 && html("span", { class: "muted" }, number(total))),
        total > jobs.length && html("span", { class: "muted" }, `The first ${jobs.length}`),
      ),
      jobs.length > 0
        ? table(name, jobs, [owner, ...columns].filter(Boolean))
        : html("p", { class: "card muted" }, whenEmpty),
    );
  }

  #pager() {
    // A button that is really disabled would drop the focus.
    const button = (name, works) =>
      html("button", { type: "button", name, "aria-disabled": String(!works) }, sentence(name));
    return html(
      "nav",
      { class: "buttons", "aria-label": "Pages of ended jobs" },
      button("newer", this.#pages.length > 0),
      button("older", this.#ended.next_page_token),
    );
  }
}
