// The queries that were run on the store, beside the one that is open.

import { button, card, choice, empty, field, outcome, timeOf, when } from "../parts/basics.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { changed, given, go } from "../state/route.js";
import { store } from "../state/store.js";
import { html, nothing } from "../vendor/lit-html.js";
import { pastCards, pastSettings, pastTitle } from "./past.js";

const PAGE = 50;
const OPERATIONS = "auc evaluate sweep matrix ensemble compare controls audit project fit apply steering".split(" ");

/** @type {(row: Row, open: string | undefined) => Content} */
const entry = (row, open) =>
  html`<a href=${changed({ id: row.id, replay: null })} aria-current=${row.id === open ? "true" : nothing}>
    <strong>${pastTitle(row)}</strong><span>${row.headline}</span>
    <small>${[timeOf(row), ...pastSettings(row)].join(" · ")}
      ${when(row.changed, html`<span class="badge label-1">data changed</span>`)}</small></a>`;

/** @param {Options} options */
function filters(options) {
  /** @type {(label: string, name: string, values: Json[]) => Content} */
  const menu = (label, name, values) =>
    field(
      label,
      choice([["", "any"], ...values], options[name], (value) => go({ [name]: value, offset: null }), "gone"),
    );
  return html`<div class="filters">${menu("Query", "operation", OPERATIONS)}
    ${menu("Dataset", "dataset", [...new Set(store.datasets.map((own) => own.dataset))])}
    ${menu("Data since", "changed", [["true", "changed"]])}</div>`;
}

/** `rows` has one more than a page where there is another. @type {(rows: Row[], options: Options) => Content} */
function entries(rows, options) {
  const offset = Number(options.offset ?? 0);
  const to = (/** @type {number} */ place) => () => go({ offset: place > 0 ? `${place}` : null });
  const pager = html`<p class="submit">${button("Newer", offset ? to(offset - PAGE) : undefined)}
    ${button("Older", rows.length > PAGE ? to(offset + PAGE) : undefined)}</p>`;
  const list = rows.length
    ? html`<div class="entries">${rows.slice(0, PAGE).map((row) => entry(row, options.id))}</div>`
    : empty("No such query yet", html`<p>Those from the shell, Python and this page all appear here.</p>`);
  return [list, when(offset || rows.length > PAGE, pager)];
}

/** @type {View} */
export const past = {
  title: "History",
  family: "history",
  draw(options) {
    const { id, replay, ...filter } = options;
    const query = given({ ...filter, limit: PAGE + 1 });
    const page = load(["history", query], (signal) => request("history", { query, signal }));
    const list = outcome(page, "Reading the history…", (rows) => entries(rows, options));
    const hint = html`<div class="card">${empty("Choose a query", html`<p>Its result is shown as it was then.</p>`)}</div>`;
    return html`<div class="split history">${card("History", button("Refresh", page.retry), filters(options), list)}
      <div class="stack">${id ? pastCards(options) : hint}</div></div>`;
  },
};
