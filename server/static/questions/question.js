// What the views of probe questions share: their options, their defaults and the card around a result.

import { card, empty, outcome, source, versionName } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { copyButtons, questionCode } from "../parts/share.js";
import { ask } from "../state/api.js";
import { load } from "../state/resources.js";
import { current, given, only } from "../state/route.js";
import { hasTarget, mainSlice } from "../state/slices.js";
import { datasetsOf, findModel, modelName, models, parametersOf, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { noDatasets } from "../views/datasets.js";

const OPERATIONS = ["sweep", "matrix", "audit"];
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

/** The model's datasets, those with labels and with more parts first. @param {string} model */
export const richestFirst = (model) =>
  datasetsOf(model).sort((a, b) => Number(hasTarget(b)) - Number(hasTarget(a)) || b.slices.length - a.slices.length);

/**
 * Every URL gets its model, since the store may gain another. A URL that has one is never given a slice.
 * @type {(options: Options, slices?: (model: string) => string[]) => Options}
 */
export function defaults(options, slices = (/** @type {string} */ model) => [mainSlice(richestFirst(model)[0]).name]) {
  if (options.model || !models().length) return {};
  const model = modelName(models()[0]);
  if (!options.train && !options.test) return { model, train: slices(model) };
  return models().length === 1 ? { model } : {};
}

/** The form, and beside it the results once there is a question. @type {(options: Options, form: Content, results: () => Content) => Content} */
export function layout(options, form, results) {
  if (!store.datasets.length) return noDatasets();
  /** @type {(title: string, text: string) => Content} */
  const lacking = (title, text) => html`<div class="card">${empty(title, html`<p>${text}</p>`)}</div>`;
  const why = options.model
    ? `This store has no model ${options.model}.`
    : "This link names none, and the store has several.";
  const content = !findModel(options.model)
    ? lacking("Choose a model", why)
    : options.train || options.slices
      ? results()
      : lacking("Choose a slice", "Tick one in the list.");
  return html`<div class="split">${form}<div class="stack">${content}</div></div>`;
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
 * @param {string} parts.doing
 * @param {(result: Row) => Row[]} parts.rows
 * @param {(answer: Answer) => Content} parts.show
 */
export function resultCard({ title, operation, query, more, doing, rows, show }) {
  const answer = asked(operation, given({ ...query, ...more }));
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
      copyButtons(view, options, questionCode(operation, query)),
    ],
    source(model, ...settingsOf(withSettled(query, answer.value?.result)), versionName(answer.version)),
    outcome(answer, doing, show),
  );
}
