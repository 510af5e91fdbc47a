// What the views of probe queries share: their options, their defaults and the card around a result.

import { card, empty, outcome, source, timeOf, versionName } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { noDatasets } from "../parts/no-datasets.js";
import { copyButtons, queryCode } from "../parts/share.js";
import { ask } from "../state/api.js";
import { load } from "../state/resources.js";
import { current, given, only } from "../state/route.js";
import { mainSlice, richestFirst, withFullNames } from "../state/slices.js";
import { findModel, modelName, models, parametersOf, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";

const OPERATIONS = ["sweep", "matrix"];
const IN_TITLE = ["model", "train", "test", "slice", "layer", "test_layer", "over", "metrics", "scores"];

/** @type {(operation: string, name: string) => boolean} */
export const takes = (operation, name) => parametersOf(operation).some((parameter) => parameter.name === name);
export const isOfPoint = (/** @type {string} */ name) => name.startsWith("at_");

/**
 * The options of the URL that go to an operation. Those of the other tabs stay behind. One that nothing knows goes
 * along, so that the server refuses it.
 * @type {(operation: string, options: Options) => Options}
 */
export const queryOf = (operation, options) =>
  only(
    options,
    (name) => takes(operation, name) || !(isOfPoint(name) || OPERATIONS.some((other) => takes(other, name))),
  );

/** The options of a first query about a dataset. @type {(dataset: Dataset) => Options} */
export const mainQuery = (dataset) => ({ model: modelName(dataset.model), train: [mainSlice(dataset).name] });

/**
 * Every URL gets its model and its slices' datasets, since the store may gain others. One that names neither a model
 * nor a slice gets what `about` gives for the most telling dataset.
 * @type {(options: Options, about: (dataset: Dataset) => Options) => Options}
 */
export function defaults(options, about) {
  if (!store.datasets.length) return {};
  if (!(options.model || options.train || options.test || options.slices)) {
    const named = store.datasets.filter(({ dataset }) => dataset === options.dataset);
    return { ...about(richestFirst(named.length ? named : store.datasets)[0]), ...options };
  }
  const model = options.model ?? (models().length === 1 ? modelName(models()[0]) : undefined);
  return model ? withFullNames({ ...options, model }) : options;
}

/** The results, or what the URL lacks for them. @type {(options: Options, results: () => Content) => Content} */
export function onceAsked(options, results) {
  /** @type {(title: string, text: string) => Content} */
  const lacking = (title, text) => html`<div class="card">${empty(title, html`<p>${text}</p>`)}</div>`;
  const why = options.model
    ? `This store has no model ${options.model}.`
    : "This link names none, and the store has several.";
  if (!findModel(options.model)) return lacking("Choose a model", why);
  return options.train || options.slices ? results() : lacking("Choose a slice", "A query needs rows to read.");
}

/** The form, and beside it the results. @type {(options: Options, form: Content, results: () => Content) => Content} */
export function layout(options, form, results) {
  if (!store.datasets.length) return noDatasets();
  return html`<div class="split">${form}<div class="stack">${onceAsked(options, results)}</div></div>`;
}

/** @type {(operation: string, query: Options) => Resource<Answer>} */
export const asked = (operation, query) =>
  load([operation, query], (signal, report) => ask(operation, query, signal, report));

/** @type {(query: Row) => string} */
export function pairName({ train, test }) {
  const [from, to] = [train, test ?? train].map((names) => [names].flat().join(", "));
  return test || !Array.isArray(train) || train.length === 1 ? `${from} → ${to}` : from;
}

/** The options that a title leaves out. @param {Row} query */
export const settingsOf = (query) =>
  Object.entries(query).flatMap(([name, value]) => (IN_TITLE.includes(name) ? [] : `${name}=${value}`));

/** What the server settled by the data, such as the kind of target. @type {(query: Row, result: Row | undefined) => Row} */
function withSettled(query, result) {
  if (!result || [undefined, "binary", "auto"].includes(result.query.task)) return query;
  const { task, probe, C } = result.query;
  return { ...query, task, ...(task === "number" && { probe, C }) };
}

/** @type {(kind: string, query: Row, version: string) => string} */
export function nameOfFile(kind, query, version) {
  const layer = query.layer == null ? null : `layer${query.layer}`;
  return fileName(
    [kind, query.train, query.slice, query.test, layer, `${query.model}`.split("/").at(-1)],
    [query, version],
  );
}

/**
 * A result under a title that comes from the same query, with its downloads and its code.
 * @param {object} parts
 * @param {string} parts.title
 * @param {string} parts.operation
 * @param {Options} parts.query
 * @param {Options} [parts.more] options that only make the answer hold more
 * @param {Resource<Answer>} [parts.answer] the query's answer, if it does not simply come from a job
 * @param {string} parts.doing
 * @param {(result: Row) => Row[]} parts.rows
 * @param {(answer: Answer) => Content} parts.show
 */
export function resultCard({ title, operation, query, more, answer, doing, rows, show }) {
  answer ??= asked(operation, given({ ...query, ...more }));
  const past = answer.value?.row;
  const { view, options } = current();
  const model = options.model;
  return card(
    title,
    [
      downloads(
        nameOfFile(operation, query, answer.version),
        answer.value,
        ({ result }) => csv(rows(result).map((row) => ({ ...row, model }))),
        ({ image }, format) => image(format),
      ),
      copyButtons(view, options, queryCode(operation, query)),
    ],
    source(
      model,
      ...settingsOf(withSettled(query, answer.value?.result)),
      past && `recorded on ${timeOf(past)}`,
      versionName(answer.version),
    ),
    outcome(answer, doing, show),
  );
}
