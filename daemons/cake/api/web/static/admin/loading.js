// Loading a model: say which, see its plan, and only then load it.

import { Dialog, html, withFields } from "../common.js";
import { Layers, Swatch } from "./models.js";
import { bytes, Facts, layers, Note, number, Progress } from "./parts.js";

const Choice = ({ name, label, choices, given }) =>
  html`<label class="field">
    <span>${label}</span>
    <select name=${name}>
      ${Object.entries(choices).map(
        ([value, text]) =>
          html`<option value=${value} defaultSelected=${value === given[name]}>${text}</option>`,
      )}
    </select>
  </label>`;

function Form({ given, error, onPlan, onClose }) {
  const submit = withFields(({ source, alias, context, quantize, strategy }) =>
    onPlan({
      source,
      id: alias.trim() || source,
      context: Number(context) || undefined,
      quantize: quantize || undefined,
      strategy: strategy || undefined,
    }),
  );
  const strategies = {
    "": "the master's default",
    auto: "auto: the fastest",
    proportional: "proportional: every node",
  };
  return html`<form class="stack" onSubmit=${submit}>
    ${error && html`<div role="alert"><${Note} tone="bad" text=${error} /></div>`}
    <label class="field">
      <span>Model</span>
      <input name="source" required defaultValue=${given.source} ref=${focus}
        autocapitalize="off" spellcheck=${false} placeholder="HuggingFaceTB/SmolLM2-1.7B-Instruct" />
      <small>A hub id, REPO:FILE.gguf, or a path on the master. Planning downloads it.</small>
    </label>
    <div class="pairs">
      <label class="field">
        <span>Name in the API</span>
        <input name="alias" defaultValue=${given.id === given.source ? "" : given.id} placeholder="as above" />
      </label>
      <label class="field">
        <span>Context, in tokens</span>
        <input name="context" type="number" min="2" defaultValue=${given.context} placeholder="what fits" />
      </label>
      <${Choice} name="quantize" label="Quantise" given=${given}
        choices=${{ "": "the master's default", q8_0: "q8_0", q4_0: "q4_0" }} />
      <${Choice} name="strategy" label="Placement" given=${given} choices=${strategies} />
    </div>
    <div class="buttons">
      <button type="button" onClick=${onClose}>Cancel</button>
      <button class="primary">Show the plan</button>
    </div>
  </form>`;
}

/** Each step replaces the one that had the focus. */
function focus(element) {
  if (element) queueMicrotask(() => element.focus());
}

function Plan({ plan, onLoad, onBack }) {
  const row = (stage, index) => html`<tr>
    <td class="wraps"><${Swatch} index=${index} /><bdi>${stage.node}</bdi></td>
    <td>${stage.device}</td>
    <td>${layers(stage)}</td>
    ${["weights", "kv", "offered"].map((part) => html`<td>${bytes(stage.memory[part])}</td>`)}
  </tr>`;
  const facts = [
    ["Predicted answers", `${number(plan.predicted.decode)} tokens/s`],
    ["Predicted prompts", `${number(plan.predicted.prompt)} tokens/s`],
    ["Context", number(plan.context)],
    ["KV pool", number(plan.kv_tokens)],
  ];
  return html`<div class="stack plan">
    <p>The plan for <b><bdi>${plan.id}</bdi></b>, on the cluster as it is now:</p>
    <${Layers} stages=${plan.stages} />
    <div class="scrolls">
      <table>
        <thead><tr>${["Node", "Device", "Layers", "Weights", "KV", "Offered"].map((h) => html`<th>${h}</th>`)}</tr></thead>
        <tbody>${plan.stages.map(row)}</tbody>
      </table>
    </div>
    <${Facts} kind="figures" facts=${facts} />
    <div class="buttons">
      <button onClick=${onBack}>Back</button>
      <button class="primary" ref=${focus} onClick=${onLoad}>Load</button>
    </div>
  </div>`;
}

const Planning = ({ action, onClose }) =>
  html`<div class="stack">
    <p>${action.text}</p>
    <${Progress} ...${action.progress ?? { phase: "starting" }} />
    <div class="buttons"><button ref=${focus} onClick=${onClose}>Go on in the background</button></div>
  </div>`;

/** `action` is the planning, once that has been asked for. */
export function LoadDialog({ given, error, action, onPlan, onLoad, onBack, onClose }) {
  const steps = {
    running: () => html`<${Planning} ...${{ action, onClose }} />`,
    done: () => html`<${Plan} plan=${action.result} ...${{ onLoad, onBack }} />`,
  };
  const form = () =>
    html`<${Form} error=${error ?? action?.text} ...${{ given, onPlan, onClose }} />`;
  return html`<${Dialog} title="Load a model" onClose=${onClose}>${(steps[action?.state] ?? form)()}<//>`;
}

export const UnloadDialog = ({ id, onUnload, onClose }) =>
  html`<${Dialog} title="Unload this model?" onClose=${onClose}>
    <div class="stack">
      <p><b><bdi>${id}</bdi></b> will stop answering. Running requests get a few seconds to finish, and its files are kept.</p>
      <div class="buttons">
        <button onClick=${onClose}>Cancel</button>
        <button class="danger" onClick=${onUnload}>Unload</button>
      </div>
    </div>
  <//>`;
