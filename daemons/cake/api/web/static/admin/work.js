// Batch jobs, and what administrators did lately.

import { html } from "../common.js";
import { number, Progress, State } from "./parts.js";

const Job = ({ job }) =>
  html`<tr>
    <td>${job.id}</td>
    <td class="wraps"><bdi>${job.name}</bdi><small>${job.waiting_for ?? job.error}</small></td>
    <td class="wraps"><bdi>${job.model}</bdi><small>${job.cpu_request}</small></td>
    <td><${State} state=${job.state} /></td>
    <td>
      <label class="progress">
        <span>${number(job.done)} of ${number(job.total)}</span>
        <span>${job.failed > 0 && `${number(job.failed)} failed`}</span>
        <progress max=${job.total} value=${job.done} />
      </label>
    </td>
  </tr>`;

export const Jobs = ({ jobs }) =>
  jobs.length
    ? html`<div class="card scrolls jobs" tabindex="0" role="group" aria-label="Table of jobs">
        <table>
          <thead><tr><th>Job</th><th>Name</th><th>Model</th><th>State</th><th>Requests</th></tr></thead>
          <tbody>${jobs.map((job) => html`<${Job} key=${job.id} job=${job} />`)}</tbody>
        </table>
      </div>`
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
  html`<ol class="card actions">
    ${actions.toReversed().map((action) => html`<${Action} key=${action.number} ...${{ action, onReview }} />`)}
  </ol>`;
