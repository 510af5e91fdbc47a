// A chain's text, with marks on the places that were read.

import { html } from "../vendor/lit-html.js";

// A long text opens at its first mark.
customElements.define(
  "chain-text",
  class extends HTMLElement {
    /** @param {string} _ anything that changes with the marks */
    set about(_) {
      requestAnimationFrame(() => {
        const mark = /** @type {HTMLElement | null} */ (
          this.querySelector("mark.decisive") ?? this.querySelector("mark")
        );
        this.scrollTop = mark ? mark.offsetTop - this.clientHeight / 2 : 0;
      });
    }
  },
);

/** Offsets count code points, as Python's do; a JavaScript string's indexes do not. @type {(text: string, marks: Mark[]) => Content[]} */
export function marked(text, marks) {
  const [points, parts] = [[...text], /** @type {Content[]} */ ([])];
  let at = 0;
  for (const { start, end, wrap } of marks.toSorted((a, b) => a.end - b.end)) {
    const from = Math.max(start, at);
    parts.push(points.slice(at, from).join(""));
    at = Math.max(end, from);
    parts.push(wrap(points.slice(from, at).join("")));
  }
  return [...parts, points.slice(at).join("")];
}

/** A mark on a line break, or on nothing, gets a sign. @type {(text: string, kind?: string, title?: string, strength?: number) => Content} */
export function mark(text, kind = "", title = "", strength = 1) {
  const sign = /^[^\S\n]*\n\s*$/.test(text) ? "↵" : text ? "" : "▏";
  return html`<mark class=${kind} title=${title} data-sign=${sign} style="--strength: ${strength}">${text}</mark>`;
}

/** How many tokens' states the row's state is the mean of. @param {Omit<Example, "label">} row */
const averaged = ({ token_start, token_index }) => (token_index ?? 0) - (token_start ?? token_index ?? 0) + 1;

/** @param {Omit<Example, "label">} row */
export const whatWasRead = (row) =>
  averaged(row) > 1 ? `mean of ${averaged(row)} tokens` : row.token == null ? "" : `token ${JSON.stringify(row.token)}`;

/** The span is underlined, and what was read of it is marked. @type {(row: Omit<Example, "label">, kind?: string, title?: string, strength?: number) => Mark[]} */
export function readMarks(row, ...look) {
  const { char_start: start, char_end: end, token } = row;
  if (start == null || end == null) return [];
  /** @param {string} span */
  function wrap(span) {
    // The span may begin or end within the token.
    const pieces = averaged(row) > 1 || !token ? [] : [token, token.trimStart(), token.trimEnd(), token.trim()];
    const tail = pieces.find((piece) => piece && span.endsWith(piece)) ?? span;
    return tail === span ? mark(span, ...look) : html`<u>${span.slice(0, -tail.length)}${mark(tail, ...look)}</u>`;
  }
  return [{ start, end, wrap }];
}

/** What the marks in a text stand for. @param {Content[]} keys */
export const legend = (...keys) => html`<p class="legend">${keys.map((key) => html`<span>${key}</span>`)}</p>`;
export const readLegend = legend(html`<mark>where the state was read</mark>`, html`<u>the span that this ends</u>`);

export const fieldsOf = (/** @type {Example} */ row) => /** @type {Row} */ (JSON.parse(row.extra ?? "{}"));

/** @type {(prompt: string | null | undefined, marks: Mark[]) => Content} */
export function chainText(prompt, marks) {
  if (!prompt) return html`<span class="muted">No text was stored with this example.</span>`;
  const about = `${marks.map(({ end }) => end)} ${prompt}`;
  return html`<chain-text class="chain" .about=${about}>${marked(prompt, marks)}</chain-text>`;
}
