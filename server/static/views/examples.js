// A dataset's examples, with a search of their text. For the model's own answers, each response and its grade.

import {
  button,
  card,
  choice,
  count,
  counted,
  empty,
  field,
  outcome,
  source,
  textInput,
  versionName,
  when,
} from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { copyButtons } from "../parts/share.js";
import { table } from "../parts/table.js";
import { chainText, readMarks, whatWasRead } from "../parts/text.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { given, go } from "../state/route.js";
import { distinctSlices, mainSlice } from "../state/slices.js";
import { datasetsOf, modelName, models, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { noDatasets } from "./datasets.js";

const PAGE = 50;
const SHOWN_APART = ["response_text", "reference", "cut_off"];
const isGenerated = (/** @type {Dataset} */ dataset) => dataset.slices.some(({ slice }) => slice === "response_start");
const fieldsOf = (/** @type {Example} */ row) => /** @type {Row} */ (JSON.parse(row.extra ?? "{}"));
const plain = (/** @type {Json} */ value) =>
  typeof value === "object" && value ? JSON.stringify(value) : `${value ?? ""}`;

/** The SQL of the search and of the label's filter. @param {Options} options */
function condition({ search, label, where }) {
  const sought = `'${`${search}`.replaceAll("'", "''")}'`;
  const parts = [
    search && `contains(lower(concat_ws(' ', prompt, extra ->> 'reference')), lower(${sought}))`,
    label === "none" && "label IS NULL",
    where && `(${where}\n)`,
  ];
  return parts.filter(Boolean).join(" AND ");
}

/** @type {(dataset: Dataset | undefined) => string[][]} */
function labelNames(dataset) {
  const means = dataset && dataset.label_means !== "unknown" ? ` (${dataset.label_means})` : "";
  const [zero, one, none] =
    dataset && isGenerated(dataset) ? ["right", "wrong", "ungraded"] : ["0", `1${means}`, "unlabelled"];
  return Object.entries({ 0: zero, 1: one, none });
}

/** @type {(rows: Example[], dataset: Dataset | undefined) => Content} */
function examplesTable(rows, dataset) {
  const names = Object.fromEntries(labelNames(dataset));
  const keys = [...new Set(rows.flatMap((row) => Object.keys(fieldsOf(row))))];
  const targets = dataset?.target?.split(",") ?? [];
  const others = keys.filter((key) => ![...SHOWN_APART, ...targets].includes(key));
  const about = (/** @type {Example} */ row) =>
    [row.position, row.step && `step ${row.step}`, whatWasRead(row)].filter(Boolean).join(" · ");
  const response = (/** @type {Row} */ { response_text, cut_off }) =>
    html`${plain(response_text)}${when(cut_off === true, html` <span class="badge">cut off</span>`)}`;
  const facts = (/** @type {Row} */ own) =>
    others.map((key) => {
      const value =
        typeof own[key] === "number" ? html`<span title=${own[key]}>${+own[key].toFixed(4)}</span>` : plain(own[key]);
      return when(own[key] != null, html`<dt>${key}</dt><dd>${value}</dd>`);
    });
  /** @type {(Column<Example> | false)[]} */
  const columns = [
    { title: "Row", show: (row) => row.row, isNumber: true },
    ...targets.map((key) => ({ title: key, show: (/** @type {Example} */ row) => plain(fieldsOf(row)[key]) })),
    targets.length === 0 && {
      title: dataset && isGenerated(dataset) ? "Grade" : "Label",
      show: (row) => html`<span class="badge label-${row.label}">${names[row.label ?? "none"]}</span>`,
    },
    { title: "Text", show: (row) => html`${chainText(row.prompt, readMarks(row))}<small>${about(row)}</small>` },
    keys.includes("response_text") && { title: "Response", show: (row) => response(fieldsOf(row)) },
    keys.includes("reference") && { title: "Reference", show: (row) => plain(fieldsOf(row).reference) },
    others.length > 0 && { title: "Fields", show: (row) => html`<dl>${facts(fieldsOf(row))}</dl>` },
  ];
  return html`<div class="listing">${table(
    rows,
    columns.filter((column) => column !== false),
  )}</div>`;
}

/** @param {Row} page */
function pager({ offset, rows, total, next_offset }) {
  const to = (/** @type {number} */ place) => () => {
    go({ offset: place > 0 ? `${place}` : null });
    scrollTo(0, 0);
  };
  const shown = rows.length < total && rows.length ? `${count(offset + 1)} to ${count(offset + rows.length)} of ` : "";
  return html`<p class="submit"><span class="muted">${shown}${counted(total, "row")}</span>${when(rows.length < total, [
    button("Previous", offset ? to(Math.min(offset, total) - PAGE) : undefined),
    button("Next", next_offset ? to(next_offset) : undefined),
  ])}</p>`;
}

/** @type {(options: Options, dataset: Dataset | undefined) => Content} */
function filters(options, dataset) {
  const set = (/** @type {string} */ name) => (/** @type {string} */ value) => go({ [name]: value, offset: null });
  /** @type {(model: string, name?: string) => void} */
  const open = (model, name) => go({ model, dataset: name, slice: null, offset: null });
  const parts = dataset ? distinctSlices(dataset).map((slice, i) => [i ? slice.label : "all", slice.label]) : [];
  const names = datasetsOf(options.model).map((item) => item.dataset);
  return html`<div class="filters">
    ${when(
      models().length > 1 || !names.length,
      field("Model", choice(models().map(modelName), options.model, open, "not in the store")),
    )}
    ${field(
      "Dataset",
      choice(names, options.dataset, (name) => open(options.model, name), "not in the store"),
    )}
    ${field("Slice", choice(parts, options.slice, set("slice")))}
    ${field("Label", choice([["", "any"], ...labelNames(dataset)], options.label, set("label")))}
    ${field("Search", textInput(options.search, "words in the text", set("search")))}
    ${field("where", textInput(options.where, "an SQL condition", set("where")))}
  </div>`;
}

/** @type {View} */
export const examples = {
  title: "Examples",
  family: "examples",
  defaults(options) {
    const model = options.model ?? (models().length && modelName(models()[0]));
    const dataset = model && datasetsOf(model).find((item) => item.dataset === (options.dataset ?? item.dataset));
    if (!dataset) return {};
    const slice = options.slice ?? (isGenerated(dataset) ? mainSlice(dataset).label : "all");
    return { model, dataset: dataset.dataset, slice };
  },
  draw(options) {
    if (!store.datasets.length) return noDatasets();
    const { model, dataset: name, slice = "all", label, offset, search, where } = options;
    const dataset = datasetsOf(model).find((item) => item.dataset === name);
    const query = given({
      ...{ model, offset, dataset: name, limit: PAGE, text: true, where: condition(options) },
      ...{ slice: slice === "all" ? null : `${name}:${slice}`, label: label === "none" ? null : label },
    });
    const page = load(["examples", query], (signal) => request("examples", { query, signal }));
    const show = (/** @type {Row} */ found) =>
      found.rows.length
        ? [pager(found), examplesTable(found.rows, dataset), when(found.rows.length > 10, pager(found))]
        : [empty("No example matches"), when(found.total, pager(found))];
    return html`<div class="stack"><section class="card">${filters(options, dataset)}</section>${card(
      `Examples of ${query.slice ?? name}`,
      [
        downloads(fileName(["examples", name, slice], [query, page.version]), page.value, ({ rows }) => csv(rows)),
        copyButtons("examples", options),
      ],
      source(
        model,
        label && `label ${label}`,
        search && `with “${search}”`,
        where && `where ${where}`,
        versionName(page.version),
      ),
      outcome(page, "Reading…", show),
    )}</div>`;
  },
};
