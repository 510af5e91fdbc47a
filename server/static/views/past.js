// One result from the history, as it was. All that is said of it comes from its record.

import { button, card, counted, outcome, source, timeOf, versionName, warnings, when } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { figure } from "../parts/figure.js";
import { copyButtons, replayCode } from "../parts/share.js";
import { everyColumn, folded, table } from "../parts/table.js";
import { auditRows, verdict } from "../queries/audit.js";
import { controlRows, controls, details, metricRows } from "../queries/details.js";
import { grid } from "../queries/grids.js";
import { address, layerName } from "../queries/point.js";
import { pairName, settingsOf, takes } from "../queries/query.js";
import { transfers } from "../queries/transfers.js";
import { followed, recorded, request } from "../state/api.js";
import { load } from "../state/resources.js";
import { go, link } from "../state/route.js";
import { ranges, withFullNames } from "../state/slices.js";
import { datasetsOf, modelName, withModelNames } from "../state/store.js";
import { html } from "../vendor/lit-html.js";

/** @typedef {{rows: (result: Row) => Row[], show?: (answer: Answer) => Content}} Kind */

/** @type {Kind[]} */
const [ONE, CELLS] = [
  { rows: metricRows, show: details },
  { rows: (result) => result.cells, show: grid },
];
/** @type {Record<string, Kind>} */
const KINDS = {
  ...{ auc: ONE, evaluate: ONE, ensemble: ONE, fit: ONE, sweep: CELLS, matrix: CELLS },
  controls: { rows: controlRows, show: controls },
  audit: { rows: auditRows, show: verdict },
  compare: {
    rows: ({ first, second, difference, ci_low, ci_high }) => [
      ...Object.entries({ first, second }).map(([side, { train, test, layer, value, ci_low, ci_high }]) => {
        return { side, train, test, layer, value, ci_low, ci_high };
      }),
      { side: "first minus second", value: difference, ci_low, ci_high },
    ],
  },
  project: { rows: (result) => result.axes },
  apply: { rows: (result) => Object.entries(result.metrics).map(([metric, own]) => ({ metric, ...own })) },
  steering: { rows: (result) => result.doses },
};
/** @type {(answer: PastAnswer) => Kind | undefined} */
const kindOf = ({ row, result }) =>
  result.transfers ? { rows: () => result.transfers, show: transfers } : KINDS[row.operation];
const rowsOf = (/** @type {PastAnswer} */ answer) => kindOf(answer)?.rows(answer.result) ?? [];
/** @type {(row: Row) => string[]} */
const modelsOf = (row) => [...new Set(/** @type {Row[]} */ (row.datasets).map((own) => own.model))];

/** @param {Row} row */
export function pastTitle({ operation, query, probe }) {
  const slices = query.train ? pairName(query) : (query.slice ?? query.test);
  const layer = query.layer == null ? "" : ` at layer ${layerName(query)}`;
  return `${operation}${probe ? ` with ${probe}` : ""}${slices ? `: ${slices}` : ""}${layer}`;
}

/** For a number the default of C is cv, so its value counts even where it is the usual one. @type {(row: Row) => Row} */
function optionsOf({ options, query }) {
  const layers = options.layers && { layers: ranges(options.layers).replaceAll("–", "-").replaceAll(" ", "") };
  const { task, ...rest } = { ...options, ...layers, ...(query.task === "number" && { C: query.C }) };
  return task && task !== "binary" ? { ...rest, task } : rest;
}

/** @param {Row} row */
export const pastSettings = (row) => [...modelsOf(row).map(modelName), ...settingsOf(optionsOf(row))];

/** The same query in its own tab, if a tab can ask it. @type {(row: Row) => string | undefined} */
function reopened(row) {
  const [model, ...others] = modelsOf(row).map(modelName);
  const read = /** @type {Row[]} */ (row.datasets).map(({ dataset }) => dataset);
  if (others.length || !read.every((name) => datasetsOf(model).some(({ dataset }) => dataset === name)))
    return undefined;
  const { slice, ...options } = optionsOf(row);
  /** @type {Row} */
  const { over, metrics, ...own } = withFullNames({ ...options, ...(slice && { slices: [slice] }), model }, read);
  if (row.operation === "project") return link("projection", { ...own, layer: own.layer?.join(",") });
  if (row.operation === "matrix") return link(over ?? "layers", own);
  if (["sweep", "audit"].includes(row.operation)) return link(row.operation, own);

  // One value is a point of a sweep or of a matrix.
  const { layer, test_layer = layer, ...rest } = own;
  if (!["auc", "evaluate", "controls"].includes(row.operation)) return undefined;
  if (!Object.keys(rest).every((name) => takes("sweep", name))) return undefined;
  return link(layer === test_layer ? "sweep" : "layers", {
    ...rest,
    ...(layer !== "cv" && { layers: [...new Set([layer, test_layer])].join(",") }),
    ...address({ layer, test_layer, train: own.train, test: own.test ?? own.train }),
    at_controls: row.operation === "controls" ? "true" : null,
  });
}

/** @param {PastAnswer} answer */
function show(answer) {
  const { row, result, spec } = answer;
  const [again, rows] = [reopened(row), rowsOf(answer)];
  const changes = withModelNames(row.changes.join(" "), modelsOf(row));
  const tries = `${row.n_on_test} different queries have been tested on these rows, so the best of them is optimistic.`;
  const plainly = () => [figure(spec), table(rows, everyColumn(rows)), warnings(result.warnings)];
  return html`${when(row.changed, html`<p class="notice">This result is of data that the store no longer holds. ${changes}</p>`)}
    <p class="submit">${when(again, html`<a class="quiet" href=${again}>Run it on the present data</a>`)}
      ${when(
        takes(row.operation, "model"),
        button("Replay and compare", () => go({ replay: "true" })),
      )}
      <span class="hint">${when(row.n_on_test > 1, tries)} ${when(!spec, "Its chart shows single examples, which the history does not keep.")}</span></p>
    ${(kindOf(answer)?.show ?? plainly)(answer)}`;
}

/** @type {(id: string, signal: AbortSignal, report: (progress: Progress) => void) => Promise<Row>} */
async function replay(id, signal, report) {
  for (;;) {
    const found = await request("replay", { query: { id }, signal });
    if ("matches" in found) return found;
    await followed(found, signal, report); // a slow one comes back as a job
  }
}

/** @param {Row} found */
const comparison = ({ matches, n_numbers, largest_difference, differences, changes }, /** @type {string[]} */ models) =>
  html`<div class="verdict ${matches ? "matches" : "differs"}"><strong>The numbers ${matches ? "match" : "differ"}</strong>
      <p>Of ${counted(n_numbers, "number")}, the largest difference is ${+largest_difference.toPrecision(2)}.
        ${withModelNames(changes.join(" "), models)}</p></div>${folded("The differences", differences)}`;

/** @param {Options} options */
export function pastCards({ id, replay: isReplayed }) {
  const answer = load(["past", id], (signal) => recorded(id, signal));
  const row = answer.value?.row;
  const replayed = isReplayed && row && load(["replay", id], (signal, report) => replay(id, signal, report));
  const image = (/** @type {PastAnswer} */ own, /** @type {string} */ format) => own.image(format);
  return [
    replayed &&
      card(
        `Replay of ${pastTitle(row)}`,
        [],
        source(versionName(replayed.version)),
        outcome(replayed, "Running it again…", (found) => comparison(found, modelsOf(row))),
      ),
    card(
      row ? pastTitle(row) : `Result ${id}`,
      [
        downloads(
          fileName([row && pastTitle(row)], id),
          answer.value,
          (own) => csv(rowsOf(own)),
          answer.value?.spec === null ? undefined : image,
        ),
        copyButtons("history", { id }, row && takes(row.operation, "model") ? replayCode(id) : {}),
      ],
      source(row && `as recorded on ${timeOf(row)}`, ...(row ? pastSettings(row) : [])),
      outcome(answer, "Reading…", show),
    ),
  ];
}
