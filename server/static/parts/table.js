// A table that sorts by a click on a heading, and shows its rows some at a time.

import { html, nothing, render } from "../vendor/lit-html.js";
import { button, count, fixed, when } from "./basics.js";

const PAGE = 200;
const collator = new Intl.Collator("en", { numeric: true });

class DataTable extends HTMLElement {
  #shown = PAGE;
  #by = -1;
  #isFalling = false;
  /** @type {[Column<Json>[], Json[]]} */
  #content = [[], []];

  /** @param {[Column<Json>[], Json[]]} content */
  set content(content) {
    this.#content = content;
    this.#draw();
  }

  /** Blanks come last, whichever the direction. */
  #sorted() {
    const [columns, rows] = this.#content;
    const { value, isNumber } = columns[this.#by] ?? {};
    if (!value) return rows;
    const isBlank = (/** @type {Json} */ row) => value(row) == null || Number.isNaN(value(row));
    /** @type {(a: Json, b: Json) => number} */
    const order = isNumber ? (a, b) => Number(a > b) - Number(a < b) : collator.compare;
    const known = rows.filter((row) => !isBlank(row));
    known.sort((a, b) => (this.#isFalling ? -1 : 1) * order(value(a), value(b)));
    return [...known, ...rows.filter(isBlank)];
  }

  /** @type {(column: Column<Json>, place: number) => Content} */
  #heading = ({ title, value, isNumber }, place) => {
    const sort = () => {
      [this.#isFalling, this.#by] = [this.#by === place ? !this.#isFalling : Boolean(isNumber), place];
      this.#draw();
    };
    const order = this.#by !== place ? nothing : this.#isFalling ? "descending" : "ascending";
    return html`<th scope="col" class=${isNumber ? "number" : nothing} aria-sort=${order}>${
      value ? html`<button type="button" title="Sort" @click=${sort}>${title}</button>` : title
    }</th>`;
  };

  #draw() {
    const [columns, rows] = this.#content;
    /** @type {(row: Json, column: Column<Json>) => Content} */
    const cell = (row, { show, value, isNumber }) =>
      html`<td class=${isNumber ? "number" : nothing}>${(show ?? value)?.(row)}</td>`;
    const more = () => {
      this.#shown += PAGE;
      this.#draw();
    };
    const lines = this.#sorted()
      .slice(0, this.#shown)
      .map((row) => html`<tr>${columns.map((column) => cell(row, column))}</tr>`);
    const rest = html`<p class="more">Showing ${count(lines.length)} of ${count(rows.length)} rows ${button("Show more", more)}</p>`;
    const whole = html`<table><thead><tr>${columns.map(this.#heading)}</tr></thead><tbody>${lines}</tbody></table>`;
    render(html`<div class="scroll" tabindex="0">${whole}</div>${when(lines.length < rows.length, rest)}`, this);
  }
}
customElements.define("data-table", DataTable);

/** @type {<T>(rows: T[], columns: Column<NoInfer<T>>[]) => Content} */
export const table = (rows, columns) => html`<data-table .content=${[columns, rows]}></data-table>`;

/** @type {(title: string, key: string) => Column<Row>} */
export const textColumn = (title, key) => ({ title, value: (row) => row[key] });

/** @type {(title: string, key: string, format?: (value: number) => string) => Column<Row>} */
export const numberColumn = (title, key, format = count) => ({
  title,
  value: (row) => row[key],
  show: (row) => (row[key] == null ? "" : format(row[key])),
  isNumber: true,
});

/** A column for each key of the rows. @type {(rows: Row[]) => Column<Row>[]} */
export const everyColumn = (rows) =>
  Object.keys(rows[0] ?? {})
    .filter((key) => rows.some((row) => row[key] != null))
    .map((key) => {
      if (rows.some((row) => row[key] != null && typeof row[key] !== "number")) return textColumn(key, key);
      return numberColumn(key, key, rows.every((row) => Number.isInteger(row[key] ?? 0)) ? String : fixed);
    });

/** A table behind its title. @type {(title: string, rows: Row[], columns?: Column<Row>[]) => Content} */
export const folded = (title, rows, columns = everyColumn(rows)) =>
  when(rows.length, html`<details><summary>${title}</summary>${table(rows, columns)}</details>`);
