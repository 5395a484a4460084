// Batch jobs, and what administrators did lately.

import { html } from "../common.js";
import { Note, number, Progress, State } from "./parts.js";

const Job = ({ job }) =>
  html`<li>
    <${State} state=${job.state} />
    <div>
      <p><b>Job ${job.id}</b> <bdi>${job.name}</bdi></p>
      <small><bdi>${job.model}</bdi>${job.cpu_request && ` · CPUs ${job.cpu_request}`}</small>
      <${Note} tone=${job.error ? "bad" : "quiet"} text=${job.error ?? (job.waiting_for && `Waiting for ${job.waiting_for}`)} />
      <label class="progress">
        <span>${number(job.done)} of ${number(job.total)} requests</span>
        <span>${job.failed > 0 && `${number(job.failed)} failed`}</span>
        <progress max=${job.total} value=${job.done} />
      </label>
    </div>
  </li>`;

export const Jobs = ({ jobs }) =>
  jobs.length
    ? html`<ol class="card rows">${jobs.map((job) => html`<${Job} key=${job.id} job=${job} />`)}</ol>`
    : html`<p class="empty">No jobs. Queue a file of requests with <code>cakectl submit FILE</code>.</p>`;

function Action({ action, onReview }) {
  const time = new Date(action.at * 1000).toLocaleTimeString([], { timeStyle: "short" });
  const loadable = action.command === "plan" && action.state === "done" && action.who !== "cakectl";
  return html`<li>
    <${State} state=${action.state} />
    <div>
      <p>${action.text}</p>
      <small>${time}, by ${action.who}</small>
      ${action.progress && html`<${Progress} ...${action.progress} />`}
    </div>
    ${loadable && html`<button onClick=${() => onReview(action)}>See plan</button>`}
  </li>`;
}

export const Actions = ({ actions, onReview }) =>
  html`<ol class="card rows">
    ${actions.toReversed().map((action) => html`<${Action} key=${action.number} ...${{ action, onReview }} />`)}
  </ol>`;
