// A result with one value, for two classes, many classes or numbers, and the same beside its controls.

import { count, fixed, interval, tiles, warnings } from "../parts/basics.js";
import { figure } from "../parts/figure.js";
import { folded, numberColumn, table, textColumn } from "../parts/table.js";
import { html } from "../vendor/lit-html.js";

/** @type {Record<string, string>} */
const METRICS = {
  auc: "AUC",
  accuracy: "Accuracy",
  average_precision: "Average precision",
  tpr_at_1pct_fpr: "TPR at 1% FPR",
  balanced_accuracy: "Balanced accuracy",
  macro_f1: "Macro F1",
  auc_ovr: "One-against-rest AUC",
  r2: "R²",
  spearman: "Spearman",
  mae: "Mean absolute error",
};
export const metricName = (/** @type {string} */ name) => METRICS[name] ?? name;

/** @param {Row} cell */
export function intervalNote({ interval: kind, ci_low }) {
  if (ci_low == null) return "";
  return kind === "refit"
    ? "95% intervals cover the sampling of both the test and the training rows."
    : "95% intervals resample the test rows, and leave out the sampling of the training rows.";
}

/** @param {Row[]} cells */
export function erasureNote(cells) {
  const values = [...new Set(cells.flatMap((cell) => cell.concept_correlation?.toFixed(2) ?? []))];
  return values.length ? `The erased concept's correlation with the target is ${values.join(", ")}.` : "";
}

/** The headline first. @type {(result: Row) => Row[]} */
export function metricRows({ metric, value, ci_low, ci_high, chance, metrics, chance_levels }) {
  const chances = { ...chance_levels, [metric]: chance };
  const all = Object.entries({ [metric]: null, ...metrics, ...{ [metric]: { value, ci_low, ci_high } } });
  return all.map(([name, own]) => ({ metric: name, ...own, chance: chances[name] ?? null }));
}

/** @param {Row} result */
function metricTiles(result) {
  const isBinary = result.task === "binary";
  /** @param {Row} row */
  const tile = ({ metric, value, ci_low, ci_high, chance }) => [
    metricName(metric),
    fixed(value),
    [interval(ci_low, ci_high), isBinary || chance == null ? "" : html`<div>chance ${fixed(chance)}</div>`],
  ];
  const [headline, ...others] = metricRows(result).filter(({ metric }) => metric in METRICS);
  const chosen = result.chosen_layers && [...new Set(result.chosen_layers.flat())].sort((a, b) => a - b).join(", ");
  const tested = isBinary ? `${count(result.n_test_positive)} of label 1` : result.protocol;
  return tiles([
    tile(headline),
    isBinary && ["Within folds", fixed(result.auc_within_folds) || "–", result.protocol],
    ...others.map(tile),
    [`Tested ${result.level}s`, count(result.n_test), tested],
    chosen && ["Layers chosen", chosen, "on training rows"],
  ]);
}

/** @type {(answer: Answer, actions?: Content) => Content} */
export const details = ({ result, spec }, actions) =>
  html`${metricTiles(result)}<p class="submit"><span class="hint">${intervalNote(result)} ${erasureNote([result])}</span>${actions}</p>
    ${warnings(result.warnings)}${figure(spec)}${folded("Every metric", metricRows(result))}`;

/** @type {(result: Row) => Row[]} */
export function controlRows({ probe: { metric, value, ci_low: low, ci_high: high }, controls }) {
  const none = { p_value: null, lead: null, lead_low: null, lead_high: null };
  return [{ control: "probe", metric, value, low, high, ...none }, ...controls];
}

/** @param {Answer} answer */
export function controls({ result, spec }) {
  const columns = [
    textColumn("Control", "control"),
    numberColumn(metricName(result.probe.metric), "value", fixed),
    { title: "95% range", show: (/** @type {Row} */ row) => interval(row.low, row.high), isNumber: true },
    numberColumn("p", "p_value", fixed),
    numberColumn("The probe's lead", "lead", fixed),
    { title: "Its interval", show: (/** @type {Row} */ row) => interval(row.lead_low, row.lead_high), isNumber: true },
  ];
  return html`${figure(spec)}${table(controlRows(result), columns)}
    <p class="hint">p is the chance that a control does as well as the probe. ${intervalNote(result.probe)}</p>
    ${warnings(result.warnings)}`;
}
