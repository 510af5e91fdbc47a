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
import { labelNames } from "../parts/labels.js";
import { noDatasets } from "../parts/no-datasets.js";
import { copyButtons } from "../parts/share.js";
import { table } from "../parts/table.js";
import { chainText, fieldsOf, readLegend, readMarks, whatWasRead } from "../parts/text.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { given, go, without } from "../state/route.js";
import { datasetsIn, distinctSlices, isGenerated, mainSlice, richestFirst } from "../state/slices.js";
import { datasetsOf, modelName, models, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";

const [PAGE, DOWNLOAD_PAGE] = [50, 1000];
// Not the prompt, whose template all rows share.
const SEARCHED = "coalesce(text, prompt), extra ->> 'response_text', extra ->> 'reference'";
const SHOWN_APART = ["response_text", "reference", "cut_off"];
const plain = (/** @type {Json} */ value) =>
  typeof value === "object" && value ? JSON.stringify(value) : `${value ?? ""}`;

/** The SQL of the search and of the label's filter. @param {Options} options */
function condition({ search, label, where }) {
  const sought = `'${`${search}`.replaceAll("'", "''")}'`;
  const parts = [
    search && `contains(lower(concat_ws(chr(10), ${SEARCHED})), lower(${sought}))`,
    label === "none" && "label IS NULL",
    where && `(${where}\n)`,
  ];
  return parts.filter(Boolean).join(" AND ");
}

/** Every row of the query, whichever page is shown. @type {(query: Options, version: string) => Promise<Row[]>} */
async function allRows(query, version) {
  const pages = [];
  for (let offset = 0; offset != null; ) {
    const page = await request("examples", { query: { ...query, offset, limit: DOWNLOAD_PAGE, version } });
    pages.push(page.rows);
    offset = page.next_offset;
  }
  return pages.flat();
}

/** @type {(rows: Example[], dataset: Dataset | undefined) => Content} */
function examplesTable(rows, dataset) {
  const names = labelNames(dataset);
  const keys = [...new Set(rows.flatMap((row) => Object.keys(fieldsOf(row))))];
  const targets = dataset?.target?.split(",") ?? [];
  const others = keys.filter((key) => ![...SHOWN_APART, ...targets].includes(key));
  const place = (/** @type {Example} */ row) =>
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
    { title: "Text", show: (row) => html`${chainText(row.prompt, readMarks(row))}<small>${place(row)}</small>` },
    keys.includes("response_text") && { title: "Response", show: (row) => response(fieldsOf(row)) },
    keys.includes("reference") && { title: "Reference", show: (row) => plain(fieldsOf(row).reference) },
    others.length > 0 && { title: "Fields", show: (row) => html`<dl>${facts(fieldsOf(row))}</dl>` },
  ];
  return html`${readLegend}<div class="listing">${table(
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
      field(
        "Model",
        choice(
          models().map(modelName),
          options.model,
          (model) => open(model, options.model ? undefined : options.dataset),
          "not in the store",
        ),
      ),
    )}
    ${field(
      "Dataset",
      choice(names, options.dataset, (name) => open(options.model, name), "not in the store"),
    )}
    ${field("Slice", choice(parts, options.slice, set("slice")))}
    ${field("Label", choice([["", "any"], ...Object.entries(labelNames(dataset))], options.label, set("label")))}
    ${field("Search", textInput(options.search, "words in the text", set("search")))}
    ${field("where", textInput(options.where, "an SQL condition", set("where")))}
  </div>`;
}

/** @type {(dataset: Dataset) => Options} */
const about = (dataset) => ({
  model: modelName(dataset.model),
  dataset: dataset.dataset,
  slice: isGenerated(dataset) ? mainSlice(dataset).label : "all",
});

/** @type {View} */
export const examples = {
  title: "Examples",
  family: "examples",
  about,
  datasetsIn,
  defaults(options) {
    const { model, dataset: name, slice, where } = options;
    const fitting = (model ? datasetsOf(model) : store.datasets)
      .filter((item) => item.dataset === (name ?? item.dataset))
      .filter((item) => name || [undefined, "all", ...item.slices.map((part) => part.slice)].includes(slice));
    // A link that means certain rows is never given one of several datasets.
    if (!fitting.length || (fitting.length > 1 && (name || slice || where))) return {};
    return { ...about(richestFirst(fitting)[0]), ...options };
  },
  draw(options) {
    if (!store.datasets.length) return noDatasets();
    const { model, dataset: name, slice = "all", label, offset, search, where } = options;
    const [dataset] = datasetsIn(options);
    const form = html`<section class="card">${filters(options, dataset)}</section>`;
    if (!model || !name) {
      const why = html`<p>This link does not say which it means.</p>`;
      return html`<div class="stack">${form}<div class="card">${empty("Choose a dataset", why)}</div></div>`;
    }
    const query = given({
      ...{ model, offset, dataset: name, limit: PAGE, text: true, where: condition(options) },
      ...{ slice: slice === "all" ? null : `${name}:${slice}`, label: label === "none" ? null : label },
    });
    const page = load(["examples", query], (signal) => request("examples", { query, signal }));
    const show = (/** @type {Row} */ found) =>
      found.rows.length
        ? [pager(found), examplesTable(found.rows, dataset), when(found.rows.length > 10, pager(found))]
        : [empty("No example matches"), when(found.total, pager(found))];
    return html`<div class="stack">${form}${card(
      `Examples of ${query.slice ?? name}`,
      [
        downloads(
          fileName(["examples", name, slice], [without(query, "offset"), page.version]),
          page.value,
          async ({ version }) => csv(await allRows(query, version)),
        ),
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
