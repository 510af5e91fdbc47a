// Boxes for a conversation, which is kept as JSON in the place of a text.

import { current } from "../state/route.js";
import { html } from "../vendor/lit-html.js";
import { button, choice } from "./basics.js";
import { textBox } from "./editor.js";

const ROLES = ["system", "user", "assistant"];

/** @typedef {{role: string, content: string}} Turn */

/** Undefined if it is not a list of turns of plain text. @type {(text: string) => Turn[] | undefined} */
function parsed(text) {
  try {
    const found = JSON.parse(text);
    const turns = found.messages ?? found;
    const isTurn = (/** @type {Row} */ turn) => typeof turn.role === "string" && typeof turn.content === "string";
    return turns.length && turns.every(isTurn) ? turns : undefined;
  } catch {
    return undefined;
  }
}

/** Any other text becomes the user's turn. @type {(text: string) => Turn[]} */
export const turnsOf = (text) => parsed(text) ?? [{ role: "user", content: text.trim() }];

/** The other way round. Several turns stay in JSON, so that nothing is lost. @param {string} text */
export function plainText(text) {
  const turns = turnsOf(text);
  return turns.length === 1 && turns[0].role === "user" ? turns[0].content : text;
}

/** @type {import("./editor.js").Boxes} */
export function turnBoxes(text, keep) {
  /** From the URL as it is now: a click may follow a change before the page is drawn again. @param {(turns: Turn[]) => Turn[]} change */
  function edit(change) {
    const { draft, text: saved } = current().options;
    keep(JSON.stringify(change(turnsOf(draft ?? saved ?? ""))));
  }
  const turns = turnsOf(text);
  /** @type {(turn: Turn, i: number) => Content} */
  function box(turn, i) {
    const set = (/** @type {Partial<Turn>} */ own) => edit((all) => all.with(i, { ...all[i], ...own }));
    const roles = choice([...new Set([...ROLES, turn.role])], turn.role, (role) => set({ role }));
    return html`<div class="turn"><label><span class="offscreen">Role ${i + 1}</span>${roles}</label>
      ${textBox(`Turn ${i + 1}`, turn.content, (content) => set({ content }))}
      ${button("Remove", turns.length > 1 ? () => edit((all) => all.toSpliced(i, 1)) : undefined)}</div>`;
  }
  const role = turns.at(-1)?.role === "user" ? "assistant" : "user";
  return html`${turns.map(box)}${button("Add a turn", () => edit((all) => [...all, { role, content: "" }]))}`;
}
