// A box of text that runs only when it is submitted. Until then what was typed is `draft` in the URL.

import { amend, current, go } from "../state/route.js";
import { html } from "../vendor/lit-html.js";
import { when } from "./basics.js";

/** The box whose latest typing is not yet in the URL. @type {EventTarget | null} */
let untold = null;

/** Makes the draft the option `name`. If that changes nothing, `last` is run again. @type {(name: string, last: Resource<unknown> | undefined) => void} */
export function submit(name, last) {
  untold?.dispatchEvent(new Event("change"));
  const { draft } = current().options;
  if (draft == null) return last?.retry();
  amend({ draft: null });
  go({ [name]: draft });
}

/** @typedef {(text: string, keep: (text: string) => void) => Content} Boxes */

/** @type {(label: string, text: string, keep: (text: string) => void, placeholder?: string) => Content} */
export function textBox(label, text, keep, placeholder = "") {
  /** @param {Event & {target: HTMLTextAreaElement}} event */
  function edited({ type, target }) {
    untold = type === "input" ? target : null;
    if (!untold && target.isConnected) keep(target.value);
  }
  return html`<textarea class="code" rows="6" aria-label=${label} placeholder=${placeholder} spellcheck="false" autocapitalize="off"
    .value=${text} @input=${edited} @change=${edited}></textarea>`;
}

/** @type {(options: Options, name: string, run: () => void, parts: {boxes: Boxes, verb: string, hint: Content}) => Content} */
export function editor(options, name, run, { boxes, verb, hint }) {
  const saved = options[name] ?? "";
  const keep = (/** @type {string} */ text) => amend({ draft: text === saved ? null : text || " " });
  /** @param {KeyboardEvent} event */
  const shortcut = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
  return html`<div class="boxes" @keydown=${shortcut}>${boxes(options.draft ?? saved, keep)}</div>
    <div class="submit">
      <button type="button" class="primary" title="Ctrl+Enter" @click=${run}>${verb}</button>
      ${when(options.draft && saved, html`<span class="badge">edited since the result below</span>`)}
      <span class="hint">${hint}</span>
    </div>`;
}
