// A reply as Markdown. Its own HTML stays text, it loads no image, and the result is sanitised.

import { Component, html, IconButton } from "../common.js";
import DOMPurify from "../vendor/dompurify.js";
import { Marked } from "../vendor/marked.js";

const ALLOWED = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["href", "title", "start", "align"],
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: token.text || token.href }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

function sanitised(markup) {
  const fragment = DOMPurify.sanitize(markup, ALLOWED);
  for (const link of fragment.querySelectorAll("a[href]")) {
    if (!["http:", "https:", "mailto:"].includes(link.protocol)) link.removeAttribute("href");
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  }
  return fragment;
}

/** `navigator.clipboard` is missing over plain HTTP, which is how a LAN reaches the page. */
function copy(text) {
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  return document.execCommand("copy");
}

export class Copy extends Component {
  render({ text, label }, { copied }) {
    const onClick = () => {
      this.setState({ copied: copy(text) });
      setTimeout(() => this.setState({ copied: false }), 1500);
    };
    return html`<${IconButton} icon=${copied ? "done" : "copy"} ...${{ label, onClick }} />`;
  }
}

const Code = ({ lang, text }) =>
  html`<div class="code">
    <div><small>${lang}</small><${Copy} text=${text} label="Copy the code" /></div>
    <pre tabindex="0"><code>${text}</code></pre>
  </div>`;

/** While a reply streams, only its last block is made anew, so a selection above it stays. */
class Block extends Component {
  shouldComponentUpdate({ markup }) {
    return markup !== this.props.markup;
  }

  render({ markup }) {
    return html`<div class="block" dir="auto" ref=${(element) => element?.replaceChildren(sanitised(markup))} />`;
  }
}

function blocks(text) {
  try {
    return marked
      .lexer(text)
      .filter((token) => !["space", "def"].includes(token.type))
      .map((token) =>
        token.type === "code"
          ? html`<${Code} lang=${token.lang} text=${token.text} />`
          : html`<${Block} markup=${marked.parser([token])} />`,
      );
  } catch {
    return html`<p class="plain">${text}</p>`; // nested too deeply for the parser
  }
}

export class Markdown extends Component {
  shouldComponentUpdate({ text }) {
    return text !== this.props.text;
  }

  render({ text }) {
    return html`<div class="markdown">${blocks(text)}</div>`;
  }
}
