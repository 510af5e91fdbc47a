// SQL on the catalog.

import { button, card, counted, empty, outcome, source, versionName, warnings, when } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { editor, submit, textBox } from "../parts/editor.js";
import { copyButtons, sqlCode } from "../parts/share.js";
import { table } from "../parts/table.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { go } from "../state/route.js";
import { store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";

const SAMPLES = {
  "Label balance": `SELECT dataset, position, count(*) AS n, round(avg(label), 3) AS share_of_label_1
FROM examples
GROUP BY ALL ORDER BY ALL`,
  "Examples with their text": `SELECT dataset, row, step, label, token, text
FROM examples JOIN chains USING (dataset, model, chain_id)
ORDER BY dataset, row LIMIT 20`,
  Columns: `SELECT table_name, column_name, data_type
FROM information_schema.columns
WHERE table_name IN ('examples', 'chains', 'datasets')`,
};
const AS_TEXT = /\bextra\s*->>\s*'(?:\$\.)?([^']+)'(?!\s*\)?\s*(::|AS\s+(DOUBLE|FLOAT|REAL|\w*INT|DECIMAL)))/gi;
const NUMERIC = /^(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\))$/;

/** @typedef {{columns: string[], types: string[], rows: Row[], truncated: boolean, warnings: string[]}} Found */

const numeric = (/** @type {Found} */ { columns, types }) => columns.filter((_, i) => NUMERIC.test(types[i]));

/** Values come as text, so that none is rounded. This is only for sorting them. @param {string | null} text */
function asNumber(text) {
  if (text == null) return null;
  return /^-?\d+$/.test(text) ? BigInt(text) : Number(text.replace("inf", "Infinity"));
}

/** @param {Found} found */
function rowsTable(found) {
  const columns = found.columns.map((title) => {
    const isNumber = numeric(found).includes(title);
    return {
      title,
      isNumber,
      value: (/** @type {Row} */ row) => (isNumber ? asNumber(row[title]) : row[title]),
      show: (/** @type {Row} */ row) => row[title] ?? html`<i class="muted">NULL</i>`,
    };
  });
  return [warnings(found.warnings), found.rows.length ? table(found.rows, columns) : empty("No row matches")];
}

/** The fields of the datasets, and a note on any number that the query takes as text. @param {string} sql */
function fieldNotes(sql) {
  const fields = store.datasets.flatMap((dataset) => Object.entries(dataset.fields));
  const numbers = fields.filter(([, type]) => NUMERIC.test(type)).map(([name]) => name);
  const asText = new Set([...sql.matchAll(AS_TEXT)].map(([, name]) => name).filter((name) => numbers.includes(name)));
  const names = [...new Set(fields.map(([name]) => name))].join(", ");
  return [
    warnings(
      [...asText].map((name) => `extra ->> '${name}' is text, and sorts as text. The column ${name} is a number.`),
    ),
    when(
      names,
      html`<details><summary>The datasets' own fields, which are also columns of examples</summary><p class="hint">${names}</p></details>`,
    ),
  ];
}

/** @type {View} */
export const sql = {
  title: "SQL",
  family: "sql",
  defaults: ({ q }) => ({ q: q ?? SAMPLES["Label balance"] }),
  draw(options) {
    const { q } = options;
    /** @type {Resource<Found>} */
    const answer = load(["sql", q], (signal) => request("sql", { query: { q, format: "text" }, signal }));
    const [found, run] = [answer.value, () => submit("q", answer)];
    const name = fileName([found?.truncated ? "query-cut" : "query"], [q, answer.version]);
    return html`<div class="stack">
      ${card(
        "SQL",
        Object.entries(SAMPLES).map(([title, text]) => button(title, () => go({ q: text, draft: null }))),
        editor(options, "q", run, {
          boxes: (text, keep) => textBox("SQL", text, keep),
          verb: "Run",
          hint: "One SELECT on examples, chains and datasets, in DuckDB's SQL.",
        }),
        fieldNotes(q),
      )}
      ${card(
        found ? `${found.truncated ? "The first " : ""}${counted(found.rows.length, "row")}` : "Result",
        [
          downloads(name, found, (own) => csv(own.rows, own.columns, numeric(own))),
          copyButtons("sql", { q }, sqlCode(q)),
        ],
        source(versionName(answer.version)),
        outcome(answer, "Running…", rowsTable, run),
      )}
    </div>`;
  },
};
