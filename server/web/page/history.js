// What one attempt has measured and reported so far, fetched piece by piece.

import { getText, getWindow } from "./api.js";

const MAX_POINTS = 4000;
const MAX_METRICS = 24;
const REQUESTS_PER_REFRESH = 8;
const AXES = ["step", "epoch"];
// They place a report, and are nothing to draw.
const COUNTERS = /^(total_)?(step|epoch|batch)(e?s)?$/;
// How the worker writes the numbers that JSON does not have.
const NON_NUMBERS = ["NaN", "Infinity", "-Infinity"];

function parse(line) {
  try {
    return JSON.parse(line);
  } catch {
    return undefined;
  }
}

// Keeps the ends, and the lowest and the highest point of each narrow stretch, so no spike is lost.
function thin(points) {
  const [first, last] = [points[0], points.at(-1)];
  const stretch = Math.abs(last[0] - first[0]) / (MAX_POINTS / 5) || 1;
  const groups = new Map();
  for (const point of points) {
    const place = Math.floor((point[0] - first[0]) / stretch);
    const [low, high] = groups.get(place) ?? [point, point];
    groups.set(place, [point[1] < low[1] ? point : low, point[1] > high[1] ? point : high]);
  }
  const kept = new Set([first, last, ...[...groups.values()].flat()]);
  // Steps that go back and forth leave too many stretches.
  const stride = kept.size > MAX_POINTS / 2 ? 2 : 1;
  return points.filter((point, index) => kept.has(point) && index % stride === 0);
}

export class History {
  // Each is [time, used, budget, used, budget, ...], for the host and then each GPU.
  memory = [];
  // By name: {axis, points, broken}. A point is [x, y]; `broken` is the first x with no finite y.
  metrics = new Map();
  #path;
  #memoryRead = 0;
  #logRead = 0;
  #reports = 0;
  #complete = false;

  // `stream` is "metrics" for those that the job reports, or "observed" for those seen of it.
  constructor(job, attempt, stream) {
    this.stream = stream;
    this.#path = `jobs/${job}/${attempt}`;
  }

  // `ended`: the attempt had ended before this call. False while there is more to fetch at once.
  async refresh(ended) {
    if (this.#complete) return true;
    const lines = await getText(`${this.#path}/memory?from=${this.#memoryRead}`);
    this.#memoryRead += lines.length;
    this.memory = this.memory.concat(lines.split("\n").map(parse).filter(Array.isArray));
    for (let request = 0; request < REQUESTS_PER_REFRESH; request++) {
      const piece = await getWindow(`${this.#path}/${this.stream}?from=${this.#logRead}`);
      for (const { data } of piece.chunks) {
        for (const line of new TextDecoder().decode(data).split("\n")) this.#add(parse(line));
      }
      this.#logRead = piece.end;
      if (piece.end >= piece.size || piece.end === piece.start) {
        this.#complete = ended;
        return true;
      }
    }
    return false;
  }

  #add(report) {
    if (typeof report !== "object" || report === null || Array.isArray(report)) return;
    this.#reports++;
    const axis = AXES.find((name) => Number.isFinite(report[name])) ?? "report";
    const x = axis === "report" ? this.#reports : report[axis];
    for (const [name, y] of Object.entries(report)) {
      if (COUNTERS.test(name) || (typeof y !== "number" && !NON_NUMBERS.includes(y))) continue;
      if (!this.metrics.has(name) && this.metrics.size < MAX_METRICS) {
        this.metrics.set(name, { axis, points: [] });
      }
      const metric = this.metrics.get(name);
      if (metric?.axis !== axis) continue;
      if (!Number.isFinite(y)) metric.broken ??= x;
      else if (metric.points.push([x, y]) > MAX_POINTS) metric.points = thin(metric.points);
    }
  }
}
