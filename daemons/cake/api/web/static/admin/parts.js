// The small pieces of the cluster page, and how it writes numbers.

import { html } from "../common.js";

export function bytes(count) {
  const gib = count / 2 ** 30;
  return gib >= 1 ? `${gib.toFixed(1)} GiB` : `${Math.ceil(count / 2 ** 20)} MiB`;
}

export const number = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value && value < 10 ? 1 : 0 });
export const duration = (seconds) =>
  seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
export const percent = (part, whole) => `${Math.floor((100 * part) / whole)}%`;
export const layers = (stage) => `${stage.first_layer}–${stage.last_layer}`;

const TONES = {
  good: ["up", "ready", "completed", "done", "healthy"],
  bad: ["down", "failed", "gpu lost", "unhealthy", "offline"],
  quiet: ["drained", "cancelled", "queued", "left"],
};

export const tone = (state) => Object.keys(TONES).find((t) => TONES[t].includes(state)) ?? "warn";
export const State = ({ state }) => html`<span class="state ${tone(state)}">${state}</span>`;
export const Note = ({ tone, text }) => (text ? html`<p class="note ${tone}">${text}</p>` : null);

/** `facts` are [name, value]. One with no value is left out. */
export const Facts = ({ facts, kind = "facts" }) =>
  html`<dl class=${kind}>
    ${facts
      .filter(([, value]) => value)
      .map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;

/** A bar of memory. `parts` are [name, bytes, class], and together are the whole. */
export const Meter = ({ parts }) =>
  html`<div class="meter" aria-hidden="true">
      ${parts.map(([, size, kind]) => size > 0 && html`<i class=${kind} style=${{ flexGrow: size }} />`)}
    </div>
    <ul class="legend">
      ${parts.map(([name, size, kind]) => html`<li class=${kind}>${name} <b>${bytes(size)}</b></li>`)}
    </ul>`;

/** Without a total, the bar only shows that something is going on. */
export function Progress({ phase, done, total }) {
  const amount = total ? `${percent(done, total)} of ${bytes(total)}` : "";
  return html`<label class="progress">
    <span>${phase}</span><span>${amount}</span>
    ${total ? html`<progress key="known" max=${total} value=${done} />` : html`<progress key="unknown" />`}
  </label>`;
}

export const Section = ({ title, action, children }) =>
  html`<section aria-label=${title}>
    <div class="heading"><h2>${title}</h2>${action}</div>
    ${children}
  </section>`;
