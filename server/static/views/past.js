// One result from the history, as it was. All that is said of it comes from its record.

import { button, card, counted, outcome, source, versionName, warnings, when } from "../parts/basics.js";
import { csv, downloads, fileName } from "../parts/downloads.js";
import { figure } from "../parts/figure.js";
import { copyButtons, replayCode } from "../parts/share.js";
import { everyColumn, folded, table } from "../parts/table.js";
import { detectorRows, verdict } from "../questions/audit.js";
import { controlRows, controls, details, metricRows } from "../questions/details.js";
import { grid } from "../questions/grids.js";
import { address, layerName } from "../questions/point.js";
import { pairName, settingsOf, takes } from "../questions/question.js";
import { followed, request } from "../state/api.js";
import { load } from "../state/resources.js";
import { go, link } from "../state/route.js";
import { ranges } from "../state/slices.js";
import { modelName, withModelNames } from "../state/store.js";
import { html } from "../vendor/lit-html.js";

/** @typedef {Answer & {row: Row}} Past */
/** @typedef {{rows: (result: Row) => Row[], show?: (answer: Answer) => Content}} Kind */

/** @type {Kind[]} */
const [ONE, CELLS] = [
  { rows: metricRows, show: details },
  { rows: (result) => result.cells, show: grid },
];
/** @type {Record<string, Kind>} */
const KINDS = {
  ...{ auc: ONE, evaluate: ONE, ensemble: ONE, sweep: CELLS, matrix: CELLS },
  controls: { rows: controlRows, show: controls },
  audit: { rows: detectorRows, show: verdict },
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
const rowsOf = (/** @type {Past} */ { row, result }) => KINDS[row.operation]?.rows(result) ?? [];
/** @type {(row: Row) => string[]} */
const modelsOf = (row) => [...new Set(/** @type {Row[]} */ (row.datasets).map((own) => own.model))];

export const timeOf = (/** @type {Row} */ row) =>
  new Date(row.time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {Row} row */
export function pastTitle({ operation, query }) {
  const slices = query.train ? pairName(query) : (query.slice ?? query.test);
  const layer = query.layer == null ? "" : ` at layer ${layerName(query)}`;
  return `${operation}${slices ? `: ${slices}` : ""}${layer}`;
}

/** For a number the default of C is cv, so its value counts even where it is the usual one. @type {(row: Row) => Row} */
function optionsOf({ options, query }) {
  const layers = options.layers && { layers: ranges(options.layers).replaceAll("–", "-").replaceAll(" ", "") };
  const { task, ...rest } = { ...options, ...layers, ...(query.task === "number" && { C: query.C }) };
  return task && task !== "binary" ? { ...rest, task } : rest;
}

/** @param {Row} row */
export const pastSettings = (row) => [...modelsOf(row).map(modelName), ...settingsOf(optionsOf(row))];

/** The same question in its own tab, if a tab can ask it. @type {(row: Row) => string | undefined} */
function reopened(row) {
  const [model, ...others] = modelsOf(row).map(modelName);
  /** @type {Row} */
  const { over, slice, metrics, ...own } = { ...optionsOf(row), model };
  if (others.length) return undefined;
  if (row.operation === "project") return link("projection", { ...own, slices: [slice], layer: own.layer?.join(",") });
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

/** @type {(id: string, signal: AbortSignal) => Promise<Past>} */
async function read(id, signal) {
  const path = `history/${encodeURIComponent(id)}`;
  const { result, ...row } = await request(path, { signal });
  // The status 409 means a figure of single examples, which are not recorded.
  const spec = await request(`${path}/chart`, { signal }).catch((error) =>
    error.status === 409 ? null : Promise.reject(error),
  );
  return { row, result, spec, image: (format) => request(`${path}/chart`, { query: { format }, isFile: true }) };
}

/** @param {Past} answer */
function show(answer) {
  const { row, result, spec } = answer;
  const [again, rows] = [reopened(row), rowsOf(answer)];
  const changes = withModelNames(row.changes.join(" "), modelsOf(row));
  const tries = `${row.n_on_test} different questions have been tested on these rows, so the best of them is optimistic.`;
  const plainly = () => [figure(spec), table(rows, everyColumn(rows)), warnings(result.warnings)];
  return html`${when(row.changed, html`<p class="notice">This result is of data that the store no longer holds. ${changes}</p>`)}
    <p class="submit">${when(again, html`<a class="quiet" href=${again}>Ask it of the present data</a>`)}
      ${when(
        takes(row.operation, "model"),
        button("Replay and compare", () => go({ replay: "true" })),
      )}
      <span class="hint">${when(row.n_on_test > 1, tries)} ${when(!spec, "Its figure shows single examples, which the history does not keep.")}</span></p>
    ${(KINDS[row.operation]?.show ?? plainly)(answer)}`;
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
  const answer = load(["past", id], (signal) => read(id, signal));
  const row = answer.value?.row;
  const replayed = isReplayed && row && load(["replay", id], (signal, report) => replay(id, signal, report));
  const image = (/** @type {Past} */ own, /** @type {string} */ format) => own.image(format);
  return [
    replayed &&
      card(
        `Replay of ${pastTitle(row)}`,
        [],
        source(versionName(replayed.version)),
        outcome(replayed, "Asking again…", (found) => comparison(found, modelsOf(row))),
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
