// SQL on the catalog.

import { request } from "./api.js";
import { card, count, empty, h, warnings } from "./dom.js";
import { note } from "./route.js";
import { copyButtons, sqlCode } from "./share.js";
import { csvButton, downloads, plainCell, table } from "./table.js";
import { Task } from "./task.js";

const SAMPLES = {
  "Label balance": `SELECT dataset, position, count(*) AS n, avg(label) AS share_of_label_1
FROM examples
GROUP BY ALL ORDER BY ALL`,
  "Examples with their text": `SELECT dataset, row, step, label, token, text
FROM examples JOIN chains USING (dataset, model, chain_id)
ORDER BY dataset, row LIMIT 20`,
  Columns: `SELECT table_name, column_name, data_type
FROM information_schema.columns
WHERE table_name IN ('examples', 'chains', 'datasets')`,
};

async function answer(q, signal) {
  const found = await request("sql", { query: { q }, signal });
  const { columns, rows, truncated } = found;
  const isNumber = (name) => rows.some((row) => typeof row[name] === "number");
  const shown = columns.map((name) => [name, (row) => plainCell(row[name]), isNumber(name)]);
  return card(
    `${truncated ? "The first " : ""}${count(rows.length)} row${rows.length === 1 ? "" : "s"}`,
    [downloads(csvButton(truncated ? "query-cut" : "query", rows, "CSV", columns)), copyButtons(sqlCode(q))],
    warnings(found.warnings),
    rows.length ? table(shown, rows) : empty("No row matches"),
  );
}

export function sqlView({ options, leaving }) {
  const task = new Task(leaving);
  const editor = h("textarea.code", { rows: 6, spellcheck: "false", autocapitalize: "off", "aria-label": "SQL" });
  const show = () => task.run("Running…", (signal) => answer(editor.value, signal));

  function run(event, text = editor.value) {
    event.preventDefault();
    editor.value = text;
    note("sql", { q: text });
    show();
  }
  editor.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run(event));
  const samples = Object.entries(SAMPLES).map(([name, text]) =>
    h("button.quiet", { type: "button", onclick: (event) => run(event, text) }, name),
  );
  const hint = h("span.hint", {}, "Ctrl+Enter. One SELECT on examples, chains and datasets, in DuckDB's SQL.");
  const form = h("form", { onsubmit: run }, editor, h("div.submit", {}, h("button.primary", {}, "Run"), hint));
  editor.value = options.q ?? SAMPLES["Label balance"];
  show();
  return h("div.stack", {}, card("SQL", samples, form), task.element);
}
