// Boxes for a conversation, which is kept as JSON in the place of a text.

import { current } from "../state/route.js";
import { html } from "../vendor/lit-html.js";
import { button, choice } from "./basics.js";
import { textBox } from "./editor.js";

const ROLES = ["system", "user", "assistant"];

/** @typedef {{role: string, content: string}} Turn */

/** Undefined unless the text is blank, or JSON with turns of plain text. @type {(text: string) => Turn[] | undefined} */
export function turnsOf(text) {
  if (!text.trim()) return [{ role: "user", content: "" }];
  try {
    const value = JSON.parse(text);
    const turns = value.messages ?? value;
    const isTurn = (/** @type {Row} */ turn) => typeof turn.role === "string" && typeof turn.content === "string";
    return turns.length && turns.every(isTurn) ? turns : undefined;
  } catch {
    return undefined;
  }
}

/** The text changes only when a box does. `turns` are what it holds. @type {(turns: Turn[], keep: (text: string) => void) => Content} */
export function turnBoxes(turns, keep) {
  /** From the URL as it is now: a click may follow a change before the page is drawn again. @param {(turns: Turn[]) => Turn[]} change */
  function edit(change) {
    const { draft, text: saved } = current().options;
    const text = draft ?? saved ?? "";
    const messages = change(turnsOf(text) ?? turns);
    const hasMore = turnsOf(text) && text.trimStart().startsWith("{"); // such as tools
    keep(JSON.stringify(hasMore ? { ...JSON.parse(text), messages } : messages));
  }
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
