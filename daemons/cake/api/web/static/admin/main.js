// The cluster page: signing in, asking for the overview every second, and sending changes.

import { Header, html, Icon, IconButton, mount, send, sentence, withFields } from "../common.js";
import { Charts } from "./charts.js";
import { LoadDialog, UnloadDialog } from "./loading.js";
import { Model } from "./models.js";
import { Node } from "./nodes.js";
import { Note, Section, State, tone } from "./parts.js";
import { Actions, Jobs } from "./work.js";

const CSRF = "cake.csrf";

const state = {
  signedIn: false,
  refusal: null, // why signing in failed
  overview: null,
  offline: false,
  outcome: null, // of the last change made here: {state, text}, or the {number} of an action
  loading: null, // the load dialog: {given, number, error}
  unloading: null,
};
const update = mount(Page, state);
let latest = 0; // the newest request for the overview; older answers are dropped

async function call(method, path, body) {
  const headers = { "X-CSRF-Token": localStorage.getItem(CSRF) ?? "" };
  const signal = AbortSignal.timeout(8000);
  return (await send(method, `/admin/api/${path}`, { body, headers, signal })).json();
}

function forget(refusal) {
  localStorage.removeItem(CSRF);
  latest += 1;
  update({
    signedIn: false,
    refusal,
    overview: null,
    outcome: null,
    loading: null,
    unloading: null,
  });
}

async function refresh() {
  const own = ++latest;
  const answer = await call("GET", "overview").catch((error) => error);
  if (own !== latest) return;
  if (!(answer instanceof Error)) update({ overview: answer, offline: false });
  else if ([401, 403].includes(answer.status)) forget("Your session has ended. Sign in again.");
  else update({ offline: true });
}

async function signIn(proof) {
  try {
    localStorage.setItem(CSRF, (await call("POST", "session", proof)).csrf);
    update({ signedIn: true, refusal: null });
    await refresh();
  } catch (error) {
    update({ refusal: `${sentence(error.message)}.` });
  }
}

/** Sends a change, and says on the page what came of it. */
async function change(method, path, body) {
  const outcome = await call(method, path, body).then(
    (reply) => ({ number: reply.action, state: "done", text: reply.message }),
    (error) => ({ state: "failed", text: `That did not go through: ${error.message}` }),
  );
  if (path === "session" && outcome.state === "done") return forget(null);
  await refresh();
  if (state.signedIn) update({ outcome, loading: null, unloading: null });
}

async function plan(given) {
  const loading = await call("POST", "plan", given).then(
    (reply) => ({ given, number: reply.action }),
    (error) => ({ given, error: sentence(error.message) }),
  );
  await refresh();
  if (state.loading) update({ loading });
}

const findAction = (number) => state.overview.actions.find((action) => action.number === number);

const SignIn = ({ refusal }) =>
  html`<main class="sign-in">
    <form class="card stack" onSubmit=${withFields(signIn)}>
      <h1>Sign in</h1>
      ${refusal && html`<div role="alert"><${Note} tone="bad" text=${refusal} /></div>`}
      <p>Run <code>cakectl admin</code> on the master and open the link that it prints, or give the token here.</p>
      <label class="field">
        <span>Admin token</span>
        <input name="token" type="password" required autofocus autocomplete="current-password" />
      </label>
      <button class="primary">Sign in</button>
      <small>The token is <code>CAKE_ADMIN_TOKEN</code>, or else is in the file <code>admin-token</code> in the master's state folder.</small>
    </form>
  </main>`;

function Outcome({ outcome }) {
  const shown = outcome?.number ? findAction(outcome.number) : outcome;
  return html`<div class="outcome" role="status">
    ${
      shown &&
      html`<div class="note ${tone(shown.state)}">
      <p>${shown.text}${shown.state === "running" ? "…" : "."}</p>
      <${IconButton} icon="close" label="Dismiss" onClick=${() => update({ outcome: null })} />
    </div>`
    }
  </div>`;
}

function Notices({ overview: { nodes, discovery }, offline }) {
  const named = nodes.filter((node) => node.notice);
  return html`
    ${offline && html`<p class="note bad" role="alert">The master does not answer. This is the last that it said.</p>`}
    ${named.map((node) => html`<p class="note warn"><b><bdi>${node.name}</bdi>:</b> ${node.notice}</p>`)}
    <${Note} tone="quiet" text=${discovery?.problem && sentence(discovery.problem)} />`;
}

function Dialogs({ loading, unloading }) {
  const onClose = () => update({ loading: null, unloading: null });
  if (unloading !== null) {
    const onUnload = () => change("POST", "unload", { id: unloading });
    return html`<${UnloadDialog} id=${unloading} ...${{ onUnload, onClose }} />`;
  }
  return (
    loading &&
    html`<${LoadDialog} ...${loading} action=${findAction(loading.number)}
    onPlan=${plan} onClose=${onClose}
    onBack=${() => update({ loading: { given: loading.given } })}
    onLoad=${() => change("POST", "load", loading.given)} />`
  );
}

function Cluster({ overview, offline, outcome, loading, unloading }) {
  const { models, nodes, jobs, actions, history, builds } = overview;
  const choose = (node) => (build) =>
    change("PUT", `nodes/${encodeURIComponent(node.name)}/build`, { build });
  const review = (action) =>
    update({ loading: { given: action.arguments, number: action.number } });
  const load = html`<button class="primary" onClick=${() => update({ loading: { given: {} } })}>
    <${Icon} name="plus" />Load a model
  </button>`;
  const up = html`<small>${nodes.filter((node) => node.state === "up").length} of ${nodes.length} up</small>`;
  return html`<main class="cluster ${offline ? "stale" : ""}">
    <h1 class="unseen">Cluster</h1>
    <${Notices} ...${{ overview, offline }} />
    <${Charts} history=${history} />
    <${Section} title="Models" action=${load}>
      ${models.map((model) => html`<${Model} key=${model.id} model=${model} onUnload=${() => update({ unloading: model.id })} />`)}
      ${!models.length && html`<p class="empty">No model is loaded.</p>`}
    <//>
    <${Section} title="Nodes" action=${up}>
      <div class="nodes">
        ${nodes.map((node) => html`<${Node} key=${node.name} node=${node} builds=${builds} onChoose=${choose(node)} />`)}
      </div>
      ${!nodes.length && html`<p class="empty">No worker has joined. <code>cakectl doctor</code> says why.</p>`}
    <//>
    <${Section} title="Jobs"><${Jobs} jobs=${jobs} /><//>
    ${actions.length > 0 && html`<${Section} title="Activity"><${Actions} actions=${actions} onReview=${review} /><//>`}
    <${Outcome} outcome=${outcome} />
    <${Dialogs} ...${{ loading, unloading }} />
  </main>`;
}

function Page({ signedIn, refusal, overview, offline }) {
  const health = offline ? "offline" : overview && (overview.problem ? "unhealthy" : "healthy");
  const cluster = overview && html`<${Cluster} ...${state} />`;
  return html`<${Header} page="admin">
      ${signedIn && health && html`<span class="health" title=${overview?.problem}><${State} state=${health} /></span>`}
      ${signedIn && html`<button class="bare" onClick=${() => change("DELETE", "session")}>Sign out</button>`}
    <//>
    ${signedIn ? cluster : html`<${SignIn} refusal=${refusal} />`}`;
}

/** A one-time link has its code in the fragment, which is taken out of the browser's history. */
async function followLink() {
  const link = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  if (link) await signIn({ link });
}

addEventListener("hashchange", followLink);
await followLink();
update({ signedIn: localStorage.getItem(CSRF) !== null });
for (;;) {
  if (state.signedIn && !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
