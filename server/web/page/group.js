// One sweep: its runs' curves on one chart, and the runs ranked by the metric that is drawn.

import { getJson } from "./api.js";
import { curveChart } from "./charts.js";
import { html, onButton, update } from "./dom.js";
import { ago, badge, isolated, jobLink, number } from "./format.js";
import { History } from "./history.js";
import { CURVE_HUES, choices, figure, heading } from "./parts.js";

const MAX_CURVES = 24;
const MAX_ROWS = 200;
const MAX_METRIC_COLUMNS = 5;
const [LOWEST, HIGHEST] = ["lowest first", "highest first"];
const LOWER_IS_BETTER = /loss|err|mse|mae|perplexity|ppl/i;

const metricsOf = (run) => run.attempts.at(-1)?.progress.metrics ?? [];
// JSON has null for a number that is not finite.
const lastValue = (run, name) => metricsOf(run).find((one) => one.name === name)?.value ?? null;
const valuesOf = (run) => run.spec.run.parameters.map((parameter) => parameter.value);

export class GroupView {
  period = 2000;
  title;
  root = html("div");
  #id;
  #state;
  // By job and attempt, for the runs that are drawn.
  #histories = new Map();
  #chosen = {};

  constructor(refreshNow, id) {
    this.#id = encodeURIComponent(id);
    onButton(this.root, (name, value) => {
      this.#chosen = name === "metric" ? { metric: value } : { ...this.#chosen, [name]: value };
      this.draw();
      refreshNow();
    });
  }

  async refresh() {
    const isFirst = !this.#state;
    this.#state = await getJson(`groups/${this.#id}`);
    const { group } = this.#state;
    this.title = `Sweep ${group.id} (${group.state})`;
    if (isFirst) this.draw();
    const wanted = new Map();
    let caughtUp = true;
    for (const run of this.#ranking().drawn) {
      for (const { number: attempt, end_time, progress } of run.attempts) {
        const stream = progress.reported ? "metrics" : "observed";
        const key = `${run.id}.${attempt}`;
        const known = this.#histories.get(key);
        const history = known?.stream === stream ? known : new History(run.id, attempt, stream);
        wanted.set(key, history);
        if (!(await history.refresh(Boolean(end_time)))) caughtUp = false;
      }
    }
    this.#histories = wanted;
    this.period = !caughtUp ? 100 : group.queued + group.running > 0 ? 2000 : 10_000;
    this.draw();
  }

  #ranking() {
    const { runs } = this.#state;
    const names = [...new Set(runs.flatMap((run) => metricsOf(run).map((one) => one.name)))];
    const metric = [this.#chosen.metric, "val_loss", "loss", names[0]].find((name) =>
      names.includes(name),
    );
    const order = this.#chosen.order ?? (LOWER_IS_BETTER.test(metric) ? LOWEST : HIGHEST);
    const sign = order === LOWEST ? 1 : -1;
    const ranked = runs
      .filter((run) => lastValue(run, metric) !== null)
      .sort((a, b) => sign * (lastValue(a, metric) - lastValue(b, metric)));
    const rest = runs.filter((run) => lastValue(run, metric) === null);
    return { names, metric, order, drawn: ranked.slice(0, MAX_CURVES), rows: [...ranked, ...rest] };
  }

  draw() {
    if (!this.#state) return;
    const { group } = this.#state;
    const ranking = this.#ranking();
    const facts = [
      ["Owner", group.owner],
      ["Submitted", ago(group.submit_time)],
      ["At once", group.max_parallel > 0 && number(group.max_parallel)],
    ];
    // The second time, the chart has its place and so its width.
    for (let pass = 0; pass < 2; pass++) {
      const width = Math.max(240, this.root.querySelector("figcaption")?.clientWidth ?? 0);
      update(
        this.root,
        heading("Sweep", group, group.command, facts),
        html(
          "section",
          { id: "diagnosis", class: `callout ${group.state}`, "data-key": "summary" },
          html("h2", {}, group.summary),
        ),
        this.#curves(width, ranking),
        this.#table(ranking),
      );
    }
  }

  #curves(width, { names, metric, order, drawn }) {
    const series = (run) =>
      run.attempts
        .map(({ number: attempt }) => this.#histories.get(`${run.id}.${attempt}`))
        .map((history) => history?.metrics.get(metric))
        .filter((one) => one?.points.length > 0);
    const axis = drawn.flatMap(series)[0]?.axis;
    if (axis === undefined) return undefined;
    const curves = drawn.map((run, place) => ({
      name: `job ${run.id}`,
      hue: CURVE_HUES[place] ?? "hue-unknown faint",
      runs: series(run)
        .filter((one) => one.axis === axis)
        .map((one) => one.points),
    }));
    const legend = drawn
      .slice(0, CURVE_HUES.length)
      .map((run, place) => [CURVE_HUES[place], isolated(valuesOf(run).join(", ").slice(0, 40))]);
    return html(
      "section",
      { "data-key": "curves" },
      figure(
        "curves",
        isolated(metric),
        legend,
        // The best are drawn last, and so on top.
        curveChart(width, curves.filter((curve) => curve.runs.length > 0).reverse(), axis),
        choices("metric", "The metric that is drawn", names, metric),
        choices("order", "Which runs are best", [LOWEST, HIGHEST], order),
      ),
    );
  }

  #table({ names, metric, rows }) {
    const { group, run_count } = this.#state;
    const metrics = [...new Set([metric, ...names])].filter(Boolean).slice(0, MAX_METRIC_COLUMNS);
    const titles = ["State", ...group.parameters, ...metrics];
    const row = (run, place) => {
      const last = metrics.map((name) => lastValue(run, name));
      const cells = [
        badge(run.state),
        ...valuesOf(run).map(isolated),
        ...last.map((value) => (value === null ? "–" : number(value))),
      ];
      const hue = last[0] !== null && metric && CURVE_HUES[place];
      return html(
        "tr",
        { "data-key": run.id },
        html(
          "th",
          { scope: "row" },
          jobLink(run.id, run.id),
          hue && [" ", html("span", { class: `swatch ${hue}` })],
        ),
        cells.map((cell, column) =>
          html("td", { class: "clipped", "data-title": titles[column] }, cell),
        ),
      );
    };
    const heads = ["Job", ...titles].map((title) =>
      html("th", { scope: "col", class: "clipped" }, isolated(title)),
    );
    const among = rows.length < run_count ? `, among the first ${number(rows.length)}` : "";
    return html(
      "section",
      { id: "runs", "data-key": "runs" },
      html(
        "div",
        { class: "heading" },
        html("h2", {}, "Runs ", html("span", { class: "muted" }, number(run_count))),
        run_count > MAX_ROWS && html("span", { class: "muted" }, `The best ${MAX_ROWS}${among}`),
      ),
      html(
        "div",
        { class: "card table" },
        html(
          "table",
          { "aria-label": "Runs" },
          html("thead", {}, html("tr", {}, heads)),
          html("tbody", {}, rows.slice(0, MAX_ROWS).map(row)),
        ),
      ),
    );
  }
}
