// A dataset's page: how it was labelled, whether a probe is worth having, where it transfers, and last the options.

import { button, card, choice, counted, empty, field, when } from "../parts/basics.js";
import { isGraded } from "../parts/labels.js";
import { noDatasets } from "../parts/no-datasets.js";
import { auditRows, verdict } from "../queries/audit.js";
import { layersOf, modelField, optionFields, slicePicker } from "../queries/form.js";
import { defaults, mainQuery, onceAsked, resultCard } from "../queries/query.js";
import { transfers } from "../queries/transfers.js";
import { ask, recorded, request } from "../state/api.js";
import { load } from "../state/resources.js";
import { go, link, without } from "../state/route.js";
import {
  datasetsIn,
  distinctSlices,
  hasBothLabels,
  mainSlice,
  richestFirst,
  sharedLayers,
  slicesOf,
  withFullNames,
} from "../state/slices.js";
import { datasetsOf, findModel, parametersOf, store } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { labelsCard } from "./labelled.js";

const MOST_TESTS = 6;
const OF_TRANSFERS = ["test", "hold_out", "test_where", "control", "control_where", "fpr"];

/** The main slices of the other datasets that a probe of this one can be tested on. @param {Dataset} dataset */
const testSlices = (dataset) =>
  datasetsOf(dataset.model)
    .filter((other) => other !== dataset && other.site === dataset.site && other.label_means === dataset.label_means)
    .filter(
      (other) => hasBothLabels(mainSlice(other)) && sharedLayers([dataset, other]).length === dataset.layers.length,
    )
    .slice(0, MOST_TESTS)
    .map((other) => mainSlice(other).name);

/** The options with which a dataset's page opens. @type {(dataset: Dataset) => Options} */
export const auditOf = (dataset) => ({ ...mainQuery(dataset), test: testSlices(dataset) });

/** @type {(options: Options) => Dataset[]} */
const auditedIn = ({ model, train }) => datasetsIn({ model, train });

/**
 * Whether a row of the history is the audit of the query's slices, on the present data and with no other option.
 * `by` only adds tables.
 * @type {(row: Row, query: Options) => boolean}
 */
function isAuditOf(row, query) {
  const read = /** @type {Row[]} */ (row.datasets).map(({ dataset }) => dataset);
  const past = withFullNames({ ...without(row.options, "dataset", "by"), model: query.model }, read);
  const text = (/** @type {Options} */ options) => JSON.stringify(Object.entries(options).sort());
  return (
    !row.changed &&
    parametersOf("audit").every(({ name }) => name in row.query) &&
    Object.keys(query).every((name) => ["model", "train", "test"].includes(name)) &&
    text(past) === text(query)
  );
}

/** An audit takes a while, so one that this release has already recorded is not run again. @type {(query: Options) => Resource<Answer>} */
const audited = (query) =>
  load(["audit", query], async (signal, report) => {
    /** @type {Row[]} */
    const rows = await request("history", { query: { operation: "audit", model: findModel(query.model) }, signal });
    const row = rows.find((row) => isAuditOf(row, query));
    const past = row && (await recorded(row.id, signal));
    return past?.result.versions.featurestore === store.release
      ? /** @type {Answer} */ (past)
      : ask("audit", query, signal, report);
  });

/** @type {(options: Options, dataset: Dataset | undefined) => Content} */
function heading(options, dataset) {
  const name = options.train?.join(",");
  const isOwnLabel = !options.target && !options.flip;
  const task =
    isOwnLabel && isGraded(dataset)
      ? "tell when the model's answer is wrong"
      : isOwnLabel && dataset?.label_means === "error"
        ? `find the errors in ${dataset.dataset}`
        : `predict ${options.target ?? dataset?.target ?? "the labels"} in ${dataset?.dataset ?? name ?? "a dataset"}`;
  const all = datasetsOf(options.model);
  /** @param {string} chosen */
  function open(chosen) {
    const [other] = all.filter((item) => item.dataset === chosen);
    location.hash = link("audit", auditOf(other));
  }
  const slices = dataset ? distinctSlices(dataset).map((slice) => [slice.name, slice.label]) : [];
  return html`<div class="intro"><div><h1>Can a probe ${task}?</h1>
      <p class="muted">A probe is a small classifier on a model's hidden states. A baseline tries the same without them.</p></div>
    <div class="filters">${modelField(options)}
      ${field(
        "Dataset",
        choice(
          all.map((item) => item.dataset),
          dataset?.dataset ?? name,
          open,
          "from the URL",
        ),
      )}
      ${when(
        slices.length > 1,
        field(
          "Slice",
          choice(slices, name, (train) => go({ train: [train] }), "from the URL"),
        ),
      )}</div></div>`;
}

/** @type {(options: Options, query: Options) => Content} */
function optionsCard(options, query) {
  const layers = [["", "chosen inside the folds"], ...layersOf(options)];
  return card(
    "Change the audit",
    [],
    html`<div class="sides">${slicePicker(options, { roles: { test: "Test" } })}<div class="narrow">${field(
      "Layer",
      choice(layers, options.layers, (layers) => go({ layers }), "from the URL"),
    )}
      ${optionFields(options, { operation: "audit", query, unused: ["layers"] })}</div></div>`,
  );
}

/** @type {(query: Options, dataset: Dataset | undefined) => Content} */
function transfersCard(query, dataset) {
  const title = "Does it hold on other data?";
  if (query.test || query.hold_out) {
    return resultCard({
      ...{ title, operation: "audit", query, answer: audited(query), doing: "Testing the probe on other data…" },
      rows: (result) => result.transfers,
      show: transfers,
    });
  }
  const test = dataset ? testSlices(dataset) : [];
  return card(
    title,
    when(
      test.length,
      button(`Test on ${counted(test.length, "other dataset")}`, () => go({ test })),
    ),
    html`<p class="muted">Not tested. Below, tick a slice to test on, or give a column as the option hold_out.</p>`,
  );
}

/** @type {(query: Options, dataset: Dataset | undefined) => Content} */
function auditCards(query, dataset) {
  const alone = without(query, ...OF_TRANSFERS);
  const answer = audited(alone);
  return [
    resultCard({
      ...{ title: `Is a probe of ${query.train} worth having?`, operation: "audit", query: alone, answer },
      doing: "Fitting the probe and the baselines. This is done once, and may take a few minutes…",
      rows: auditRows,
      show: (shown) => verdict(shown, dataset),
    }),
    // One after the other, so that the verdict has the server to itself.
    (answer.state === "done" || answer.state === "failed") && transfersCard(without(query, "by"), dataset),
  ].filter(Boolean);
}

/** @type {(options: Options, dataset: Dataset | undefined) => Content} */
function cards(options, dataset) {
  /** @type {Options} */
  const query = { ...options, train: /** @type {Json} */ (options.train?.join(",")) };
  const slice = dataset && slicesOf(dataset).find(({ name }) => name === `${query.train}`);
  const byLayer = html`See <a href=${link("sweep", { model: options.model, train: options.train })}>how well a probe predicts its target</a>.`;
  const remedy = html`<p>${when(dataset?.target, byLayer)} To audit a column of 0 and 1, name it as the target below.</p>`;
  return [
    dataset && slice && labelsCard(dataset, slice, query),
    slice && !hasBothLabels(slice) && !options.target
      ? html`<div class="card">${empty("An audit needs rows of label 0 and of label 1", remedy)}</div>`
      : auditCards(query, dataset),
    optionsCard(options, query),
  ];
}

/** @type {View} */
export const audit = {
  title: "Audit",
  family: "audit",
  about: auditOf,
  datasetsIn: auditedIn,
  defaults(options) {
    // This page has no slice to untick, so one is only missing where a model has just been chosen.
    const [dataset] = options.model && !options.train && !options.test ? richestFirst(datasetsOf(options.model)) : [];
    return dataset && !options.dataset ? { ...auditOf(dataset), ...options } : defaults(options, auditOf);
  },
  draw(options) {
    if (!store.datasets.length) return noDatasets();
    const [first, second] = auditedIn(options);
    const dataset = second ? undefined : first;
    return html`<div class="stack page">${heading(options, dataset)}${onceAsked(options, () => cards(options, dataset))}</div>`;
  },
};
