// One job: its diagnosis, its charts, its attempts and its log.

import { getJson } from "./api.js";
import { curveChart, memoryChart } from "./charts.js";
import { html, onButton, update } from "./dom.js";
import {
  ago,
  badge,
  count,
  isolated,
  jobLink,
  lengthOf,
  number,
  outcomeOf,
  progressOf,
  sentence,
  size,
  titleOf,
  usesOf,
} from "./format.js";
import { History } from "./history.js";
import { Log } from "./log.js";
import { CURVE_HUES, choices, figure, heading } from "./parts.js";

const MAX_CHARTED_ATTEMPTS = 30;
const CHANGES_NAMED = 5;
const SOURCES = {
  declared: "declared",
  planned: "planned",
  learned: "learned",
  first_run: "a first guess",
};

const meterName = (index, gpus) => (index === 0 ? "Host" : gpus > 1 ? `GPU ${index}` : "GPU");

const packagesOf = ({ project, requirements, pip }) =>
  [project, ...requirements.map((file) => file.path), ...pip].filter(Boolean).join(", ");

function checkoutOf({ commit, branch, changed, changed_count }) {
  const named = changed.slice(0, CHANGES_NAMED);
  const more = changed_count > named.length ? ` and ${changed_count - named.length} more` : "";
  const changes = named.length > 0 ? `, with changes to ${named.join(", ")}${more}` : "";
  return `${commit.slice(0, 12)}${branch && ` (${branch})`}${changes}`;
}

function jobHeading(job) {
  const { results, spec } = job;
  const facts = [
    ...progressOf(job).map(([name, value]) => [sentence(name), value]),
    ["Sweep", spec.run && jobLink(spec.run.group, spec.run.group)],
    ["Owner", job.owner],
    ["Submitted", ago(job.submit_time)],
    ["Ended", job.end_time && ago(job.end_time)],
    ["Priority", spec.priority !== 0 && String(spec.priority)],
    ["Preemptible", spec.preemptible && "yes"],
    ["Nodes", spec.nodes > 1 && String(spec.nodes)],
    ["Folder", spec.workdir && isolated(spec.workdir)],
    ["Image", spec.image],
    ["Packages", spec.packages && isolated(packagesOf(spec.packages))],
    ["Git", spec.checkout && isolated(checkoutOf(spec.checkout))],
    ["Notification", job.notification],
    [
      "Results",
      results?.file_count > 0 &&
        `${count(results.file_count, "file")}, ${size(results.total_bytes)}, ${results.fetched ? "fetched" : "not fetched"}`,
    ],
  ];
  return heading("Job", job, spec.command, facts);
}

const evidenceOf = (attempt) =>
  attempt.evidence.length > 0 && html("pre", { class: "evidence" }, attempt.evidence.join("\n"));

const adviceOf = (attempt) =>
  attempt.advice && html("p", {}, html("strong", {}, "What would help: "), attempt.advice);

function diagnosis(job) {
  const last = job.attempts.at(-1);
  const callout = (tone, ...content) =>
    html(
      "section",
      { id: "diagnosis", class: `callout ${tone}`, "data-key": "diagnosis" },
      content,
    );
  if (job.wait_reason) return callout("queued", html("h2", {}, sentence(job.wait_reason)));
  if (last?.warnings.length > 0 && job.state !== "failed") {
    return callout("queued", html("h2", {}, last.warnings.join(" ")));
  }
  if (!job.summary || job.state === "succeeded") return undefined;
  return callout(
    job.state,
    html("h2", {}, job.summary),
    job.state === "failed" && last && [adviceOf(last), evidenceOf(last)],
  );
}

function rankTable({ ranks, failed_rank, end_time }) {
  const cells = (tag, texts) => texts.map((text) => html(tag, {}, text));
  const outcome = ({ cause }) => ({ none: end_time ? "done" : "", cancelled: "stopped" })[cause];
  const row = (rank) =>
    html(
      "tr",
      { "data-key": rank.rank },
      cells("td", [
        String(rank.rank),
        rank.node || "none yet",
        size(rank.peak_host_bytes) +
          (rank.peak_gpu_bytes > 0 ? `, GPU ${size(rank.peak_gpu_bytes)}` : ""),
      ]),
      html(
        "td",
        { title: rank.summary },
        rank.rank === failed_rank
          ? badge(outcome(rank) ?? rank.cause, "failed")
          : (outcome(rank) ?? rank.cause),
      ),
    );
  return html(
    "table",
    { class: "ranks", "aria-label": "Ranks" },
    html("thead", {}, html("tr", {}, cells("th", ["Rank", "Node", "Peak memory", "End"]))),
    html("tbody", {}, ranks.map(row)),
  );
}

function attemptRow(attempt) {
  const { word, tone } = outcomeOf(attempt);
  const memory = usesOf(attempt).map((use, index) =>
    html(
      "li",
      { title: use.id },
      `${meterName(index, attempt.devices.length)} peak ${size(use.peak_bytes)}`,
      ` of ${size(use.budget_bytes)}`,
      SOURCES[use.budget_source] && ` (${SOURCES[use.budget_source]})`,
    ),
  );
  const notes = [
    attempt.ranks.length === 0 && attempt.node && `On ${attempt.node}`,
    attempt.microbatch > 0 && `Microbatch ${attempt.microbatch}`,
    attempt.resumed && (attempt.made_progress ? "Resumed, and saved something new" : "Resumed"),
    attempt.kept_file_count > 0 && `Its files are kept (${size(attempt.kept_bytes)})`,
  ];
  const story = [attempt.placement, attempt.summary, attempt.recovery].filter(Boolean).join(" ");
  return html(
    "li",
    { "data-key": attempt.number },
    html(
      "div",
      { class: "heading" },
      html("h3", {}, `Attempt ${attempt.number} `, badge(word, tone)),
      html("span", { class: "muted" }, lengthOf(attempt), " · started ", ago(attempt.start_time)),
    ),
    story && html("p", {}, story),
    html(
      "ul",
      { class: "notes muted" },
      memory,
      notes.map((note) => note && html("li", {}, note)),
    ),
    attempt.ranks.length > 0 &&
      html(
        "details",
        {},
        html("summary", {}, count(attempt.ranks.length, "rank")),
        rankTable(attempt),
      ),
    (attempt.advice || attempt.evidence.length > 0) &&
      html(
        "details",
        {},
        html("summary", {}, "Advice and evidence"),
        adviceOf(attempt),
        evidenceOf(attempt),
      ),
  );
}

// Curves that belong on one chart: every loss, or a metric and its validation.
const familyOf = (name) => (name.includes("loss") ? "loss" : name.replace(/^(val|eval)_/, ""));

export class JobView {
  period = 1000;
  title;
  #id;
  #job;
  #histories = new Map();
  #chosen = {};
  #log;
  #top = html("div");
  #charts = html("div", { class: "grid" });
  #attempts = html("section", { id: "attempts" });
  #logHeading = html("div", { class: "heading" });
  #logSection = html("section", { hidden: true }, this.#logHeading);
  root = html("div", {}, this.#top, this.#charts, this.#attempts, this.#logSection);

  constructor(refreshNow, id) {
    this.#id = encodeURIComponent(id);
    this.#log = new Log(refreshNow);
    this.#logSection.append(this.#log.root);
    onButton(this.root, (name, value) => {
      this.#chosen[name] = value;
      this.draw();
      refreshNow();
    });
  }

  async refresh() {
    const job = await getJson(`jobs/${this.#id}`);
    const isFirst = !this.#job;
    this.#job = job;
    this.title = `Job ${job.id}: ${titleOf(job).slice(0, 100)} (${job.state})`;
    if (isFirst) this.draw();
    let caughtUp = true;
    const logged = this.#logged();
    this.#logSection.hidden = !logged;
    if (logged) {
      const rank = this.#loggedRank();
      const worker = rank > 0 ? `${logged.number}.r${rank}` : logged.number;
      caughtUp = await this.#log.refresh(job.id, worker, Boolean(logged.end_time));
    }
    for (const { number: attempt, end_time, progress } of job.attempts.slice(
      -MAX_CHARTED_ATTEMPTS,
    )) {
      const stream = progress && !progress.reported ? "observed" : "metrics";
      if (this.#histories.get(attempt)?.stream !== stream) {
        this.#histories.set(attempt, new History(job.id, attempt, stream));
      }
      if (!(await this.#histories.get(attempt).refresh(Boolean(end_time)))) caughtUp = false;
    }
    this.period = !caughtUp ? 100 : job.end_time ? 10_000 : 1000;
    this.draw();
  }

  // The attempt whose log is shown: the latest, until the reader picks one.
  #logged() {
    return this.#job.attempts[this.#chosen.attempt - 1] ?? this.#job.attempts.at(-1);
  }

  // Of several nodes: the one that failed, or the first, until the reader picks one.
  #loggedRank() {
    const { ranks, failed_rank } = this.#logged();
    return ranks[this.#chosen.rank]?.rank ?? failed_rank ?? 0;
  }

  draw() {
    const job = this.#job;
    if (!job) return;
    update(this.#top, jobHeading(job), diagnosis(job));
    if (job.attempts.length === 0) return;
    // The second time, the charts have their places and so their width.
    for (let pass = 0; pass < 2; pass++) {
      const width = this.#chartWidth();
      update(this.#charts, this.#memory(width), this.#curves(width));
      if (width === this.#chartWidth()) break;
    }
    update(
      this.#attempts,
      html("div", { class: "heading" }, html("h2", {}, "Attempts")),
      html("ol", { class: "card attempts" }, job.attempts.map(attemptRow)),
    );
    const numbers = job.attempts.map((attempt) => String(attempt.number));
    const logged = String(this.#logged().number);
    const ranks = this.#logged().ranks.map(({ rank }) => String(rank));
    const rank = String(this.#loggedRank());
    const whose = [numbers.length > 1 && `attempt ${logged}`, ranks.length > 0 && `rank ${rank}`]
      .filter(Boolean)
      .join(", ");
    update(
      this.#logHeading,
      html("h2", {}, whose ? `Log of ${whose}` : "Log"),
      choices("attempt", "The attempt whose log is shown", numbers, logged),
      ranks.length > 0 && html("span", { class: "muted" }, "Rank"),
      choices("rank", "The rank whose log is shown", ranks, rank),
    );
  }

  #chartWidth() {
    return Math.max(240, this.#charts.querySelector("figcaption")?.clientWidth ?? 0);
  }

  #memory(width) {
    const attempts = this.#job.attempts.slice(-MAX_CHARTED_ATTEMPTS);
    const gpus = Math.max(...attempts.map((attempt) => attempt.devices.length));
    const order = [...Array.from({ length: gpus }, (_, index) => index + 1), 0];
    return order.map((index) =>
      figure(
        `memory-${index}`,
        `${meterName(index, gpus)} memory`,
        [
          ["hue-1", "In use"],
          ["dashed", "Budget"],
        ],
        memoryChart(width, attempts, this.#histories, index),
      ),
    );
  }

  #curves(width) {
    const metrics = new Map();
    for (const history of this.#histories.values()) {
      for (const [name, { axis, points, broken }] of history.metrics) {
        if (!metrics.has(name)) metrics.set(name, { name, axis, runs: [] });
        const metric = metrics.get(name);
        if (points.length > 0 && axis === metric.axis) metric.runs.push(points);
        metric.broken = broken;
      }
    }
    const drawable = [...metrics.values()].filter((metric) => metric.runs.length > 0);
    if (drawable.length === 0) return undefined;
    const families = [...new Set(drawable.map((metric) => familyOf(metric.name)))];
    const family = [this.#chosen.family, "loss", families[0]].find((one) => families.includes(one));
    const members = drawable.filter((metric) => familyOf(metric.name) === family);
    const { axis } = members[0];
    const curves = members
      .filter((metric) => metric.axis === axis)
      .slice(0, CURVE_HUES.length)
      .map((metric, index) => ({ ...metric, hue: CURVE_HUES[index] }));
    const latest = ({ name, runs }) => [isolated(name), ` ${number(runs.at(-1).at(-1)[1])}`];
    return figure(
      "curves",
      isolated(sentence(family)),
      curves.map((curve) => [curve.hue, latest(curve)]),
      curveChart(width, curves, axis),
      curves.map(
        ({ name, broken }) =>
          broken !== undefined &&
          html("p", { class: "waiting" }, `${name} was not finite at ${axis} ${number(broken)}.`),
      ),
      choices("family", "The metric that is drawn", families, family),
    );
  }
}
