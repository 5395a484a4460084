// The parts of the chat page.

import { Component, Dialog, html, Icon, IconButton, withFields } from "../common.js";
import { Copy, Markdown } from "./markdown.js";

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function Sidebar({ all, current, open, onNew, onPick, onRemove, onClose }) {
  const item = (conversation) => {
    const title = conversation.messages[0].content.slice(0, 80);
    return html`<li key=${conversation.id} class=${conversation.id === current.id ? "current" : ""}>
      <button class="bare pick" aria-current=${conversation.id === current.id} onClick=${() => onPick(conversation)}>
        <bdi>${title}</bdi>
      </button>
      <${IconButton} icon="trash" label="Delete “${title}”" onClick=${() => onRemove(conversation)} />
    </li>`;
  };
  return html`<aside class=${open ? "open" : ""} aria-label="Conversations"
    onKeyDown=${(event) => event.key === "Escape" && onClose()}>
    <button onClick=${onNew}><${Icon} name="plus" />New chat</button>
    <ul>${all.map(item)}</ul>
    <small>Conversations stay in this browser.</small>
  </aside>`;
}

function summary({ speed, finish, model }) {
  const endings = { length: "Reached its limit of tokens", stopped: "Stopped" };
  const figures = speed
    ? [
        `${speed.rate.toFixed(1)} tokens/s`,
        `${speed.tokens} tokens`,
        `first in ${speed.wait.toFixed(2)} s`,
      ]
    : [];
  return html`<small title=${model}>${[endings[finish], ...figures].filter(Boolean).join(" · ")}</small>`;
}

const Reply = ({ message, streaming, onRegenerate }) =>
  html`<article class="reply" aria-label="Answer" aria-busy=${streaming}>
    ${
      message.reasoning &&
      html`<details>
      <summary>${streaming && !message.content ? "Thinking…" : "Reasoning"}</summary>
      <${Markdown} text=${message.reasoning} />
    </details>`
    }
    <${Markdown} text=${message.content} />
    ${message.error && html`<p class="note bad" role="alert">${message.error}</p>`}
    ${
      streaming
        ? html`<footer><span class="pulse" /></footer>`
        : html`<footer>
          ${message.content && html`<${Copy} text=${message.content} label="Copy the answer" />`}
          ${onRegenerate && html`<${IconButton} icon="again" label="Regenerate" onClick=${onRegenerate} />`}
          ${summary(message)}
        </footer>`
    }
  </article>`;

/** Follows a growing answer, unless the reader has scrolled up. */
export class Thread extends Component {
  following = true;
  keep = (element) => (this.element = element);

  onScroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
    this.following =
      scrollHeight - scrollTop - clientHeight < 8 || (this.following && scrollTop >= this.top);
    this.top = scrollTop;
  };

  componentDidMount() {
    this.componentDidUpdate({});
  }

  componentDidUpdate(before) {
    this.following ||= this.props.streaming && !before.streaming;
    if (this.following) this.element.scrollTop = this.element.scrollHeight;
    this.top = this.following ? this.element.scrollTop : this.top;
  }

  render({ messages, streaming, onRegenerate, children }) {
    const show = (message, index) => {
      const isLast = index === messages.length - 1;
      return message.role === "user"
        ? html`<article class="question plain" aria-label="Question" dir="auto">${message.content}</article>`
        : html`<${Reply} message=${message} streaming=${isLast && streaming} onRegenerate=${isLast && onRegenerate} />`;
    };
    return html`<div class="thread" ref=${this.keep} onScroll=${this.onScroll} role="log" aria-label="Conversation" tabindex="0">
      ${messages.length ? html`<div class="column">${messages.map(show)}</div>` : children}
    </div>`;
  }
}

export function Welcome({ models }) {
  const none = html`<h1>No model is loaded</h1>
    <p class="muted">Load one on the <a href="/admin">cluster page</a>, or with <code>cakectl load MODEL</code>.</p>`;
  const some = html`<h1>What would you like to ask?</h1><p class="muted">The answer is computed on your own machines.</p>`;
  return html`<div class="welcome"><img src="/static/icon.svg" alt="" />${models && (models.length ? some : none)}</div>`;
}

export function Composer({
  conversation,
  models,
  draft,
  streaming,
  onDraft,
  onSend,
  onStop,
  onModel,
  onSettings,
}) {
  const ready = draft.trim() && models.includes(conversation.model);
  const submit = (event) => {
    event.preventDefault();
    if (ready && !streaming) onSend();
  };
  // On a touch screen there is no Shift, so Enter makes a new line.
  const onKeyDown = (event) => {
    const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (sends && !isTouch()) submit(event);
    if (event.key === "Escape") onStop();
  };
  const changed = conversation.system.trim() || conversation.temperature !== "";
  return html`<form class="composer" onSubmit=${submit}>
    <textarea id="message" aria-label="Message" placeholder="Write a message" rows="1" dir="auto" autofocus
      value=${draft} onInput=${(event) => onDraft(event.target.value)} onKeyDown=${onKeyDown} />
    <div>
      <select aria-label="Model" value=${conversation.model} onInput=${(event) => onModel(event.target.value)}>
        ${
          !models.includes(conversation.model) &&
          html`<option value=${conversation.model} disabled>${conversation.model ? `${conversation.model} (not loaded)` : "No model"}</option>`
        }
        ${models.map((model) => html`<option key=${model} value=${model}>${model}</option>`)}
      </select>
      <${IconButton} icon="sliders" label="Settings" class="bare ${changed ? "changed" : ""}" onClick=${onSettings} />
      <${IconButton} class="primary" icon=${streaming ? "stop" : "send"} label=${streaming ? "Stop" : "Send"}
        aria-disabled=${!streaming && !ready} onClick=${streaming ? onStop : submit} />
    </div>
  </form>`;
}

export const Settings = ({ conversation, onSave, onClose }) =>
  html`<${Dialog} title="Settings for this conversation" onClose=${onClose}>
    <form class="stack" onSubmit=${withFields(onSave)}>
      <label class="field">
        <span>System prompt</span>
        <textarea name="system" rows="5" defaultValue=${conversation.system} placeholder="The model's own" />
      </label>
      <label class="field">
        <span>Temperature</span>
        <input name="temperature" type="number" min="0" max="2" step="any"
          defaultValue=${conversation.temperature} placeholder="The model's own" />
        <small>From 0, the most likely text, to 2.</small>
      </label>
      <div class="buttons">
        <button type="button" onClick=${onClose}>Cancel</button>
        <button class="primary">Save</button>
      </div>
    </form>
  <//>`;

export const KeyDialog = ({ refused, onKey, onClose }) =>
  html`<${Dialog} title="This cluster needs its API key" onClose=${onClose}>
    <form class="stack" onSubmit=${withFields(onKey)}>
      ${refused && html`<p class="note bad" role="alert">That is not the API key.</p>`}
      <label class="field">
        <span>API key</span>
        <input name="key" type="password" required autocomplete="off" />
      </label>
      <small>It is <code>CAKE_API_KEY</code>, or else is in the file <code>api-key</code> in the master's state folder. This browser keeps it.</small>
      <div class="buttons"><button class="primary">Continue</button></div>
    </form>
  <//>`;

export const RemoveDialog = ({ conversation, onRemove, onClose }) =>
  html`<${Dialog} title="Delete this conversation?" onClose=${onClose}>
    <div class="stack">
      <p>“<bdi>${conversation.messages[0].content.slice(0, 80)}</bdi>” is kept nowhere else.</p>
      <div class="buttons">
        <button onClick=${onClose}>Cancel</button>
        <button class="danger" onClick=${onRemove}>Delete</button>
      </div>
    </div>
  <//>`;
