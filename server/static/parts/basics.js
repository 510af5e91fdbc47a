// Building blocks. A value in a template only ever becomes text, so a dataset cannot add markup.

import { withModelNames } from "../state/store.js";
import { live } from "../vendor/directives/live.js";
import { html, nothing } from "../vendor/lit-html.js";

export const count = (/** @type {number} */ number) => number.toLocaleString("en-US");
/** @type {(number: number, noun: string) => string} */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const fixed = (/** @type {number | null | undefined} */ number) => number?.toFixed(3) ?? "";
/** @type {(low: number | null, high: number | null) => string} */
export const interval = (low, high) => (low == null ? "" : `${fixed(low)} to ${fixed(high)}`);
export const signed = (/** @type {number} */ number) => `${number > 0 ? "+" : ""}${fixed(number)}`;
/** Such as "a, b and c". @param {string[]} words */
export const listed = (words) => new Intl.ListFormat("en-GB").format(words);
/** A class as it is, and numbers to four digits. @type {(value: Json) => string} */
export const brief = (value) =>
  [value ?? []]
    .flat()
    .map((item) => (typeof item === "number" ? +item.toPrecision(4) : item))
    .join(", ");
/** @type {(condition: unknown, content: Content) => Content} */
export const when = (condition, content) => (condition ? content : nothing);

/** @type {(text: Content, onclick: ((event: MouseEvent) => void) | undefined) => Content} */
export const button = (text, onclick) =>
  html`<button type="button" class="quiet" ?disabled=${!onclick} @click=${onclick}>${text}</button>`;

/** @type {(label: string, control: Content, hint?: string) => Content} */
export const field = (label, control, hint) =>
  html`<label class="field" title=${hint ?? nothing}><span>${label}</span>${control}</label>`;

/**
 * A menu of values, or of [value, text] pairs. A chosen value that is not among them is shown as missing.
 * @type {(values: Json[], chosen: Json, onchange: (value: string) => void, missing?: string) => Content}
 */
export function choice(values, chosen, onchange, missing = "not available") {
  const [pairs, value] = [values.map((item) => (Array.isArray(item) ? item : [item, item])), `${chosen ?? ""}`];
  if (!pairs.some(([own]) => `${own}` === value)) pairs.unshift([value, value ? `${value} (${missing})` : "Choose…"]);
  const change = (/** @type {Event & {target: HTMLSelectElement}} */ event) => onchange(event.target.value);
  const option = (/** @type {Json[]} */ [own, text]) =>
    html`<option value=${own} .selected=${live(`${own}` === value)}>${text}</option>`;
  return html`<select @change=${change}>${pairs.map(option)}</select>`;
}

/** A line of text, which counts from Enter or from leaving it. @type {(value: Json, placeholder: string, onchange: (value: string) => void, list?: string) => Content} */
export function textInput(value, placeholder, onchange, list) {
  const change = (/** @type {Event & {target: HTMLInputElement}} */ event) => onchange(event.target.value.trim());
  return html`<input .value=${value ?? ""} placeholder=${placeholder} list=${list ?? nothing} @change=${change}
    spellcheck="false" autocapitalize="off" autocomplete="off" />`;
}

/** @type {(title: string, ...text: Content[]) => Content} */
export const empty = (title, ...text) => html`<div class="state"><h2>${title}</h2>${text}</div>`;

/** @type {(text: string, share?: number, more?: Content) => Content} */
export const loading = (text, share, more) =>
  html`<div class="state loading" role="status"><p>${text}</p><progress value=${share || nothing}></progress>${more}</div>`;

/** Lines after the first keep their columns, since an SQL error points at a word. @type {(error: Error, retry: () => void) => Content} */
export function failure(error, retry) {
  const [first, ...rest] = withModelNames(error.message).split("\n");
  return html`<div class="failure" role="alert"><strong>That did not work</strong>
    <p>${first}</p>${when(rest.length, html`<pre>${rest.join("\n").replace(/^\n+/, "")}</pre>`)}${button("Try again", retry)}</div>`;
}

/** @param {string[]} messages */
export function warnings(messages) {
  const notes = messages.map((message) => html`<p class="notice">${withModelNames(message)}</p>`);
  return notes.length > 2
    ? html`<details><summary class="warned">${notes.length} warnings</summary>${notes}</details>`
    : notes;
}

/** @type {(title: Content, actions: Content, ...body: Content[]) => Content} */
export const card = (title, actions, ...body) =>
  html`<section class="card"><div class="head"><h2>${title}</h2><div class="actions">${actions}</div></div>${body}</section>`;

/** Metrics in a row, each a name, a value and a small remark. @param {(Content[] | null | undefined | false)[]} metrics */
export function tiles(metrics) {
  const tile = (/** @type {Content[]} */ [name, value, small]) =>
    html`<div><span>${name}</span><strong>${value}</strong><small>${small}</small></div>`;
  return html`<div class="metrics">${metrics.map((metric) => (metric ? tile(metric) : nothing))}</div>`;
}

/**
 * A resource in any of its states.
 * @template T
 * @param {Resource<T>} resource
 * @param {string} doing
 * @param {(value: T) => Content} show
 */
export function outcome(resource, doing, show, retry = resource.retry) {
  const { state, done = 0, total = 0 } = resource.progress;
  const states = {
    running: () =>
      loading(
        state === "queued" ? "Waiting for a turn on the server…" : doing,
        done / total,
        button("Cancel", resource.cancel),
      ),
    cancelled: () => empty("Cancelled", button("Run again", retry)),
    failed: () => failure(/** @type {Error} */ (resource.error), retry),
    done: () => show(/** @type {T} */ (resource.value)),
  };
  return html`<div class="body">${states[resource.state]()}</div>`;
}

export const versionName = (/** @type {string} */ version) => `store version ${version.split("-")[0]}`;

/** Of a row of the history. @param {Row} row */
export const timeOf = (row) =>
  new Date(row.time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** The line under a title, which says what a result is of. @param {Json[]} facts */
export const source = (...facts) => html`<p class="source">${facts.filter(Boolean).join(" · ")}</p>`;

let toastTimer = 0;
export function toast(/** @type {string} */ text) {
  const box = /** @type {HTMLElement} */ (document.getElementById("toast"));
  box.textContent = text;
  box.classList.add("shown");
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.classList.remove("shown"), 2500);
}
