// The sweep over layers, and the two heat maps.

import { button, counted, fixed, interval, warnings, when } from "../parts/basics.js";
import { figure } from "../parts/figure.js";
import { folded, numberColumn, textColumn } from "../parts/table.js";
import { given, without } from "../state/route.js";
import { datasetsIn, distinctSlices, hasBothLabels, mainSlice, richestFirst, sharedLayers } from "../state/slices.js";
import { datasetsOf } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { erasureNote, intervalNote, metricName } from "./details.js";
import { queryForm, withLayer } from "./form.js";
import { inspect, isInspected, layerName, pointCards } from "./point.js";
import { asked, defaults, layout, mainQuery, pairName, queryOf, resultCard } from "./query.js";

const ROLES = { train: "Train", test: "Test" };
const HINT = "With no test slice, the train slices are tested, out of fold.";

/** @type {(cells: Row[], onpick?: (cell: Row) => void) => Content} */
function cellTable(cells, onpick) {
  const [{ metric, task, level }] = cells;
  const columns = [
    { ...numberColumn("Layer", "layer"), show: layerName },
    textColumn("Train", "train"),
    textColumn("Test", "test"),
    numberColumn(metricName(metric), "value", fixed),
    {
      ...numberColumn("95% interval", "ci_low"),
      show: (/** @type {Row} */ cell) => interval(cell.ci_low, cell.ci_high),
    },
    task === "binary"
      ? numberColumn("Within folds", "auc_within_folds", fixed)
      : numberColumn("Chance", "chance", fixed),
    textColumn("Protocol", "protocol"),
    numberColumn(`Test ${level}s`, "n_test"),
    { title: "", show: (/** @type {Row} */ cell) => onpick && button("Inspect", () => onpick(cell)) },
  ];
  return folded(`Table of ${counted(cells.length, "value")}`, cells, columns);
}

/** For each pair of slices that has several cells, the highest. @type {(cells: Row[]) => Row[]} */
function bestCells(cells) {
  const pairs = [...Map.groupBy(cells, (cell) => JSON.stringify([cell.model, cell.train, cell.test])).values()];
  return pairs
    .filter((own) => own.length > 1)
    .map((own) => own.reduce((best, cell) => (cell.value > best.value ? cell : best)));
}

/** @type {(best: Row[], onpick?: (cell: Row) => void) => Content} */
function bestNote(best, onpick) {
  const line = (/** @type {Row} */ cell) =>
    html`<li><span>${pairName(cell)}: best at <strong>layer ${layerName(cell)}</strong>, with ${metricName(cell.metric).replace("Acc", "acc")} ${fixed(cell.value)}</span>
      ${onpick && button("Open", () => onpick(cell))}
      ${onpick && button("Choose the layer fairly", () => onpick({ ...cell, layer: "cv", test_layer: "cv" }))}</li>`;
  return html`<div class="best"><ul>${best.map(line)}</ul>
    <p class="hint">The best is picked on the test labels, so its value is optimistic. A fair choice is made inside the folds.</p></div>`;
}

/** A result that has `cells`. With `onpick`, they can be opened. @type {(answer: Answer, onpick?: (cell: Row) => void) => Content} */
export function grid({ result, spec }, onpick) {
  const best = bestCells(result.cells);
  const isBest = (/** @type {Row} */ datum) =>
    best.some((cell) => ["model", "train", "test", "layer", "test_layer"].every((key) => cell[key] === datum[key]));
  const classes = (/** @type {Row} */ datum) => ({
    best: isBest(datum),
    picked: Boolean(onpick) && isInspected(datum),
  });
  return html`${figure(spec, { classes, onpick })}
    <p class="hint">${when(onpick, `Click a ${result.over ? "cell" : "point"} for its details.`)} ${intervalNote(result.cells[0])}
      ${when(result.cells[0].level === "chain", "Each whole chain has one score.")} ${erasureNote(result.cells)}</p>
    ${when(best.length, bestNote(best, onpick))}${warnings(result.warnings)}${cellTable(result.cells, onpick)}`;
}

/**
 * @param {object} kind
 * @param {string} kind.title
 * @param {string} kind.operation
 * @param {string[]} kind.unused options of the operation that belong to another tab
 * @param {(query: Options) => string} kind.heading
 * @param {(options: Options) => Options} [kind.own] what this tab adds to the query
 * @param {(dataset: Dataset) => Options} [kind.about]
 * @param {boolean} [kind.isSingle]
 * @param {boolean} [kind.hasLayer]
 * @returns {View}
 */
function gridView({ title, operation, unused, heading, own, about = mainQuery, isSingle, hasLayer }) {
  /** @param {Options} options */
  function draw(options) {
    const query = given({ ...without(queryOf(operation, options), "over", ...unused), ...own?.(options) });
    const form = queryForm(options, { operation, query, unused, isSingle, hasLayer, roles: ROLES, hint: HINT });
    const show = (/** @type {Answer} */ answer) => grid(answer, inspect);
    return layout(options, form, () => [
      resultCard({
        title: heading(query),
        operation,
        query,
        doing: "Fitting probes…",
        rows: (result) => result.cells,
        show,
      }),
      pointCards(query, options, asked(operation, query).value?.result.cells ?? []),
    ]);
  }
  const settled = (/** @type {Options} */ options) => defaults(options, about);
  return {
    ...{ title, family: "query", about, datasetsIn, draw },
    defaults: hasLayer ? (options) => withLayer(settled(options)) : settled,
  };
}

/** A dataset's positions, or else datasets that share a layer. @param {Dataset} dataset */
function comparableSlices(dataset) {
  const others = richestFirst(datasetsOf(dataset.model)).filter((other) => other !== dataset);
  const positions = distinctSlices(dataset).filter((slice) => slice.kind === "position" && hasBothLabels(slice));
  const chosen = positions.length ? positions : [mainSlice(dataset)];
  for (const other of positions.length ? [] : others.filter(hasBothLabels)) {
    if (other.site === dataset.site && sharedLayers([...chosen, other]).length) chosen.push(mainSlice(other));
  }
  return chosen.slice(0, 4).map((slice) => slice.name);
}

export const sweep = gridView({
  title: "By layer",
  operation: "sweep",
  unused: [],
  heading: (query) => `${pairName(query)}, by layer`,
});

export const layers = gridView({
  title: "Layer × layer",
  operation: "matrix",
  unused: ["layer"],
  heading: (query) => `${pairName(query)}, layer × layer`,
  own: ({ train, test }) => ({ train: train?.slice(0, 1), test: test?.slice(0, 1) }),
  isSingle: true,
});

export const slices = gridView({
  title: "Slice × slice",
  operation: "matrix",
  unused: ["layers", "stride"],
  heading: (query) => `Slice × slice at layer ${query.layer}`,
  own: () => ({ over: "slices" }),
  about: (dataset) => ({ ...mainQuery(dataset), train: comparableSlices(dataset) }),
  hasLayer: true,
});
