// Tables, on the page and as files.

import { button, count, fill, h, save } from "./dom.js";

const PAGE = 200;
const text = (value) => (typeof value === "object" ? JSON.stringify(value) : `${value}`);

function csvCell(value) {
  return value == null ? "" : typeof value === "number" ? `${value}` : `"${text(value).replaceAll('"', '""')}"`;
}

export function csvButton(name, rows, label = "CSV", columns = Object.keys(rows[0] ?? {})) {
  return button(label, () => {
    const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))];
    const content = lines.map((line) => line.map(csvCell).join(",")).join("\n");
    save(`${name}.csv`, new Blob([content, "\n"], { type: "text/csv" }));
  });
}

export function downloads(...buttons) {
  return h("span.group", { role: "group", "aria-label": "Download" }, h("span", {}, "Download"), buttons);
}

export function plainCell(value) {
  if (value == null) return h("span.muted", {}, "NULL");
  if (typeof value !== "number" || Number.isInteger(value)) return text(value);
  return h("span", { title: value }, Math.abs(value) < 1 ? +value.toPrecision(6) : +value.toFixed(6));
}

// `columns` is a list of [heading, row => content, isNumber].
export function table(columns, rows) {
  const tag = (name, isNumber) => (isNumber ? `${name}.number` : name);
  const line = (row) => h("tr", {}, columns.map(([, cell, isNumber]) => h(tag("td", isNumber), {}, cell(row))));
  const head = h("tr", {}, columns.map(([heading, , isNumber]) => h(tag("th", isNumber), { scope: "col" }, heading)));
  const body = h("tbody");
  const more = h("p.more");

  function extend() {
    body.append(...rows.slice(body.rows.length, body.rows.length + PAGE).map(line));
    const shown = `Showing ${count(body.rows.length)} of ${count(rows.length)} rows `;
    fill(more, body.rows.length < rows.length && [shown, button("Show more", extend)]);
  }
  extend();
  return h("div", {}, h("div.scroll", { tabindex: 0 }, h("table", {}, h("thead", {}, head), body)), more);
}
