// The chat page. One answer streams at a time, and goes on while another conversation is shown.

import { Header, html, IconButton, mount, sentence } from "../common.js";
import * as api from "./api.js";
import * as store from "./store.js";
import {
  Composer,
  isTouch,
  KeyDialog,
  RemoveDialog,
  Settings,
  Sidebar,
  Thread,
  Welcome,
} from "./views.js";

const SHOWN = "cake.shown"; // which conversation this tab shows, across a reload

const kept = store.conversations();
const state = {
  all: kept,
  current:
    kept.find(({ id }) => id === sessionStorage.getItem(SHOWN)) ?? store.newConversation(kept[0]),
  models: null,
  draft: "",
  running: null, // {conversation, controller}
  dialog: null, // "settings", "key", or a conversation to delete
  sidebar: false,
  unreachable: null, // the error from asking for the models
  full: false,
};
const update = mount(Page, state);

/** On a touch screen, the keyboard would come up over what was asked for. */
const focusMessage = () => isTouch() || document.getElementById("message").focus();

function show(conversation) {
  const { models } = state;
  if (!conversation.messages.length && models?.length && !models.includes(conversation.model)) {
    conversation.model = models[0];
  }
  sessionStorage.setItem(SHOWN, conversation.id);
  update({ current: conversation });
}

function open(conversation) {
  state.sidebar = false;
  show(conversation);
  focusMessage();
}

function keep(conversation, changes = {}) {
  const full = !store.save(Object.assign(conversation, changes, { changed: Date.now() }));
  const others = state.all.filter(({ id }) => id !== conversation.id);
  update({ full, all: conversation.messages.length ? [conversation, ...others] : others });
}

async function findModels() {
  try {
    Object.assign(state, { models: await api.listModels(), unreachable: null });
    if (state.dialog === "key") state.dialog = null;
    show(state.current);
  } catch (error) {
    const asks = error.status === 401 && state.unreachable?.status !== 401;
    update({ unreachable: error, dialog: asks ? "key" : state.dialog });
  }
}

/** Answers the conversation's last question. */
async function answer(conversation) {
  const reply = {
    role: "assistant",
    content: "",
    reasoning: "",
    model: conversation.model,
    finish: "stopped",
  };
  const running = { conversation, controller: new AbortController() };
  state.running?.controller.abort();
  state.running = running;
  keep(conversation, { messages: [...conversation.messages, reply] });
  let frame = null;
  const grew = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      update({});
    });
  };
  try {
    await api.answer(conversation, running.controller.signal, grew);
  } catch (error) {
    if (!running.controller.signal.aborted)
      Object.assign(reply, { finish: null, error: sentence(error.message) });
    if (error.status === 401) state.dialog = "key";
  }
  if (state.running === running) state.running = null;
  if (state.all.includes(conversation)) keep(conversation);
  else update({});
}

function ask() {
  state.current.messages.push({ role: "user", content: state.draft });
  state.draft = "";
  answer(state.current);
}

function regenerate() {
  state.current.messages.pop();
  answer(state.current);
  focusMessage();
}

function remove(conversation) {
  if (state.running?.conversation === conversation) state.running.controller.abort();
  store.remove(conversation);
  update({ dialog: null, all: state.all.filter(({ id }) => id !== conversation.id) });
  if (state.current.id === conversation.id) open(store.newConversation(conversation));
}

/** Another tab changed the store. What is streaming here is newer than its copy there. */
function reread() {
  const streaming = state.running?.conversation;
  const all = store
    .conversations()
    .map((stored) => (stored.id === streaming?.id ? streaming : stored));
  update({ all, current: all.find(({ id }) => id === state.current.id) ?? state.current });
}

function Dialogs({ dialog, current, unreachable }) {
  const onClose = () => update({ dialog: null });
  if (dialog === "key") {
    const onKey = ({ key }) => (api.keepKey(key), findModels());
    return html`<${KeyDialog} refused=${api.hasKey() && unreachable} ...${{ onKey, onClose }} />`;
  }
  if (dialog === "settings") {
    const onSave = (settings) => (onClose(), keep(current, settings));
    return html`<${Settings} conversation=${current} ...${{ onSave, onClose }} />`;
  }
  return (
    dialog &&
    html`<${RemoveDialog} conversation=${dialog} onRemove=${() => remove(dialog)} onClose=${onClose} />`
  );
}

const Trouble = ({ unreachable, full }) =>
  html`${
    unreachable &&
    html`<p class="note bad" role="alert">
      ${sentence(unreachable.message)}.
      ${unreachable.status === 401 && html`<button onClick=${() => update({ dialog: "key" })}>Give the key</button>`}
    </p>`
  }
    ${full && html`<p class="note warn" role="alert">This browser has no room to keep this conversation. Delete some others.</p>`}`;

function Page({ all, current, models, draft, running, sidebar }) {
  const streaming = running?.conversation === current;
  const menu = html`<${IconButton} icon="menu" label="Conversations" class="bare menu"
    aria-expanded=${sidebar} onClick=${() => update({ sidebar: !sidebar })} />`;
  return html`<${Header} page="chat" before=${menu} />
    <${Sidebar} all=${all} current=${current} open=${sidebar} onPick=${open}
      onNew=${() => open(store.newConversation(current))}
      onRemove=${(dialog) => update({ dialog })} onClose=${() => update({ sidebar: false })} />
    <main onClick=${() => sidebar && update({ sidebar: false })}>
      <${Thread} key=${current.id} messages=${current.messages} streaming=${streaming} onRegenerate=${regenerate}>
        <${Welcome} models=${models} />
      <//>
      <div class="column bottom">
        <${Trouble} ...${state} />
        <${Composer} conversation=${current} models=${models ?? []} ...${{ draft, streaming }}
          onDraft=${(draft) => update({ draft })} onSend=${ask} onStop=${() => state.running?.controller.abort()}
          onModel=${(model) => keep(current, { model })} onSettings=${() => update({ dialog: "settings" })} />
      </div>
    </main>
    <${Dialogs} ...${state} />`;
}

addEventListener("storage", reread);
addEventListener("pagehide", () => state.running && store.save(state.running.conversation));
setInterval(() => document.hidden || state.unreachable?.status === 401 || findModels(), 5000);
update({});
findModels();
