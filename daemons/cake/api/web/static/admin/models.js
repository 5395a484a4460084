// Each model's pipeline, drawn as its stages and the links between them.

import { html } from "../common.js";
import {
  duration,
  Facts,
  layers,
  Meter,
  Note,
  number,
  percent,
  Progress,
  State,
  tone,
} from "./parts.js";

const colour = (index) => `tint-${index % 5}`;

/** The time of the slowest stage or link, which limits a full pipeline. */
function slowest(stages) {
  const timed = stages.length > 1 && stages.every((stage) => stage.step_seconds);
  return timed && Math.max(...stages.flatMap((s) => [s.step_seconds, s.link_seconds ?? 0]));
}

export const Layers = ({ stages }) =>
  html`<div class="layers" aria-hidden="true">
    ${stages.flatMap((stage, index) =>
      Array.from(
        { length: stage.last_layer - stage.first_layer + 1 },
        () => html`<i class=${colour(index)} />`,
      ),
    )}
  </div>`;

export const Swatch = ({ index }) => html`<i class="swatch ${colour(index)}" />`;
const Bottleneck = () => html`<span class="state warn">bottleneck</span>`;

function Stage({ stage, index, isLast, worst }) {
  const { weights, kv, scratch, offered } = stage.memory;
  const parts = [
    ["Weights", weights, "weights"],
    ["KV", kv, "kv"],
    ["Scratch", scratch, "other"],
    ["Free", Math.max(0, offered - weights - kv - scratch), "free"],
  ];
  const [slow, slowLink] = [stage.step_seconds === worst, stage.link_seconds === worst];
  const time = stage.step_seconds
    ? html`<b>${duration(stage.step_seconds)}</b> <small>a step</small>`
    : html`<small>No step yet</small>`;
  return html`<li>
    <div class="stage ${slow ? "slowest" : ""}">
      <h4><${Swatch} index=${index} /><bdi>${stage.node}</bdi></h4>
      <small>Layers ${layers(stage)} · ${stage.device}${stage.cpus && ` ${stage.cpus}`}</small>
      ${
        stage.phase === "ready"
          ? html`<p class="time"><span>${time}</span>${slow && html`<${Bottleneck} />`}</p>`
          : html`<${Progress} ...${stage} />`
      }
      <${Meter} parts=${parts} />
      ${stage.notes.map((text) => html`<${Note} tone="warn" text=${text} />`)}
    </div>
    <div class="link ${slowLink ? "slowest" : ""}">
      <span><span class="unseen">Link: </span>${stage.link_seconds != null && duration(stage.link_seconds)}</span>
      <i />
      <span>${slowLink ? "bottleneck" : isLast && "to master"}</span>
    </div>
  </li>`;
}

function Pipeline({ stages }) {
  const worst = slowest(stages);
  return html`<${Layers} stages=${stages} />
    <ol class="pipeline" aria-label="Stages">
      ${stages.map(
        (stage, index) =>
          html`<${Stage} ...${{ stage, index, worst }} isLast=${index === stages.length - 1} />`,
      )}
    </ol>`;
}

function facts({ totals, ...model }) {
  const share = (part, whole) => whole > 0 && percent(part, whole);
  return [
    ["Running", number(model.running)],
    ["Waiting", number(model.waiting)],
    ["Context", number(model.context)],
    ["KV in use", `${number(model.kv_tokens_used)} of ${number(model.kv_tokens)}`],
    ["Prefix hits", share(totals.cached_tokens, totals.prompt_tokens)],
    ["Draft hits", share(totals.accepted_tokens, totals.drafted_tokens)],
    ["Replans", totals.replans],
    ["CPUs", model.cpu_request],
  ];
}

export function Model({ model, onUnload }) {
  const busy = !model.stages.length && !model.error;
  return html`<article class="card model stack" aria-label=${model.id}>
    <div class="title">
      <h3><bdi>${model.id}</bdi></h3>
      <${State} state=${model.state} />
      <button onClick=${onUnload}>Unload</button>
    </div>
    <${Note} tone=${tone(model.state)} text=${model.error} />
    ${busy && html`<${Progress} ...${model.progress} phase=${model.progress?.phase || model.state} />`}
    ${model.context && html`<${Facts} kind="figures" facts=${facts(model)} />`}
    ${model.stages.length > 0 && html`<${Pipeline} stages=${model.stages} />`}
    ${
      model.moving_to.length > 0 &&
      html`<h4>Moving to a better plan</h4><${Pipeline} stages=${model.moving_to} />`
    }
  </article>`;
}
