// Throughput and latency over the last minutes. Each chart's axis starts at zero.

import { html } from "../common.js";
import { duration, number } from "./parts.js";

const HEIGHT = 50;
const perSecond = (value) => `${number(value)} tokens/s`;
const CHARTS = [
  ["generated", "Answers", perSecond, "rate"],
  ["prompt", "Prompts taken in", perSecond, "rate"],
  ["first_token", "Time to first token", duration, "wait"],
  ["between_tokens", "Time between tokens", duration, "wait"],
];
const RECENT = 5; // points in a mean, since a prompt's tokens are counted all at once

const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const smoothed = (values) =>
  values.map((_, end) => mean(values.slice(Math.max(0, end + 1 - RECENT), end + 1)));

function Chart({ title, write, kind, history, values }) {
  const slots = history.seconds / history.interval;
  const known = values.filter((value) => value !== null);
  const peak = Math.max(0, ...known);
  const points = values.flatMap((value, index) =>
    value === null ? [] : [[slots - values.length + index, HEIGHT * (1 - value / (peak || 1))]],
  );
  const [figure, unit] = known.length ? write(known.at(-1)).split(" ") : ["–", ""];
  const line = points.length ? `M${points.join("L")}` : "";
  // A wait exists only while there are requests, so it is drawn as dots and not joined up.
  const marks =
    kind === "wait"
      ? html`<path class="dots" d=${points.map((point) => `M${point}h0`).join("")} />`
      : line &&
        html`<path class="area" d="${line}V${HEIGHT}H${points[0][0]}Z" /><path class="line" d=${line} />`;
  return html`<figure class="card chart ${kind}">
    <figcaption>${title}</figcaption>
    <p class="figure">${figure} <small>${unit}</small></p>
    <svg viewBox="0 0 ${slots - 1} ${HEIGHT}" preserveAspectRatio="none" aria-hidden="true">${marks}</svg>
    <p class="axis"><span>last ${history.seconds / 60} min</span><span>${peak ? `peak ${write(peak)}` : "idle"}</span></p>
  </figure>`;
}

export const Charts = ({ history }) =>
  html`<section class="charts" aria-label="Throughput and latency">
    ${CHARTS.map(([field, title, write, kind]) => {
      const measured = history.points.map((point) => point[field]);
      const values = kind === "rate" ? smoothed(measured) : measured;
      return html`<${Chart} ...${{ title, write, kind, history, values }} />`;
    })}
  </section>`;
