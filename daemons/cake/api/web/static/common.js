// What both pages share. Templates make text nodes, so no name or reply is ever read as markup.

import htm from "./vendor/htm.js";
import { Component, h, render } from "./vendor/preact.js";

export { Component };
export const html = htm.bind(h);

/** Draws `view(state)`, and returns a function that changes the state and draws it again. */
export function mount(view, state) {
  return (changes) => render(view(Object.assign(state, changes)), document.getElementById("app"));
}

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A response that succeeded. Otherwise it throws, with status 0 if the master did not answer. */
export async function send(method, path, { body, headers, signal } = {}) {
  const options = {
    method,
    signal,
    headers: new Headers({ "Content-Type": "application/json", ...headers }),
    body: body && JSON.stringify(body),
  };
  const response = await fetch(path, options).catch(() => {
    throw new HttpError(0, "the master does not answer");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new HttpError(response.status, refusal.error?.message ?? `HTTP ${response.status}`);
}

/** The master's messages are phrases. One that starts with a name is shown as it is instead. */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A submit handler that gets the form's fields. */
export const withFields = (handle) => (event) => {
  event.preventDefault();
  handle(Object.fromEntries(new FormData(event.target)));
};

const ICONS = {
  close: "M6 6l12 12M18 6L6 18",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  again: "M19 12a7 7 0 1 1-2.3-5.2L19 9M19 4v5h-5",
  copy: "M9 9h10v11H9zM5 15V4h10",
  done: "M5 13l4 4L19 7",
  trash: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
  sliders: "M4 8h9M17 8h3M4 16h3M11 16h9M15 5v6M9 13v6",
};

export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>`;

export const IconButton = ({ icon, label, ...rest }) =>
  html`<button type="button" class="bare" aria-label=${label} title=${label} ...${rest}>
    <${Icon} name=${icon} />
  </button>`;

export const Header = ({ page, before, children }) =>
  html`<header class="top">
    ${before}
    <span class="brand"><img src="/static/icon.svg" alt="" /><span>cake</span></span>
    <nav aria-label="Pages">
      <a href="/" aria-current=${page === "chat" ? "page" : null}>Chat</a>
      <a href="/admin" aria-current=${page === "admin" ? "page" : null}>Cluster</a>
    </nav>
    <div class="end">${children}</div>
  </header>`;

/** Modal for as long as it is drawn. The browser keeps the focus inside, and Escape closes it. */
export class Dialog extends Component {
  componentDidMount() {
    this.opener = document.activeElement;
    this.element.showModal();
  }

  componentWillUnmount() {
    this.element.close();
    this.opener?.focus();
  }

  keep = (element) => (this.element = element ?? this.element);

  render({ title, onClose, children }) {
    return html`<dialog ref=${this.keep} aria-labelledby="dialog-title" onCancel=${onClose}>
      <h2 id="dialog-title">${title}</h2>
      ${children}
    </dialog>`;
  }
}
