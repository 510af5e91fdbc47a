// An audit's result: the verdict in a sentence, and the probe beside each baseline.

import { count, counted, fixed, interval, listed, signed, warnings, when } from "../parts/basics.js";
import { highScoreMeans } from "../parts/labels.js";
import { folded, numberColumn } from "../parts/table.js";
import { html } from "../vendor/lit-html.js";

const [COMBINED, WITH_PROBE] = ["baselines combined", "baselines with the probe"];
const CASCADE_SHARE = 0.2;
/** Each detector's name in a sentence, and what it goes by. Any other is a column of the user's. @type {Record<string, string[]>} */
const DETECTORS = {
  probe: ["the probe", "the hidden states"],
  text: ["the text", "a classifier of the words alone"],
  length: ["length", "how long the text is"],
  confidence: ["the model's confidence", "its own token probabilities"],
  p_true: ["P(True)", "the model is asked if it is right"],
  consistency: ["self-consistency", "whether fresh samples agree"],
  embedding: ["a text embedding", "a probe of a small text encoder"],
  judge: ["a judge", "another model's opinion"],
  [COMBINED]: ["all baselines together", ""],
  [WITH_PROBE]: ["the baselines and the probe", ""],
};
export const detectorName = (/** @type {string} */ key) => DETECTORS[key]?.[0] ?? key;
const price = (/** @type {number | null} */ cost) =>
  cost === 0 ? "none" : cost == null ? "not known" : count(+cost.toPrecision(2));

/** The baselines that were run, best first. A result from an earlier release has no `cost`. @type {(result: Row) => Row[]} */
function baselinesOf({ detectors, others, cost, leads }) {
  const all = { ...detectors, ...others };
  return Object.keys(cost ?? { ...detectors, length: 0 })
    .filter((key) => key !== "probe" && all[key]?.auc != null)
    .map((key) => ({ key, ...all[key], cost: cost ? cost[key] : 0, lead: leads?.[key] }))
    .sort((a, b) => b.auc - a.auc);
}

/** Whether to have the probe, and why. @type {(result: Row) => [string, string]} */
function answerOf(result) {
  const { detectors, others, gain } = result;
  const [baselines, { auc, ci_low }] = [baselinesOf(result), detectors.probe];
  const [best, together] = [baselines[0], others[COMBINED]?.auc];
  const range = gain.ci_low == null ? "" : ` (${fixed(gain.ci_low)} to ${fixed(gain.ci_high)})`;
  if (result.verdict === "no_signal") return ["No", `the probe does no better than chance, with AUC ${fixed(auc)}.`];
  if (result.verdict === "reversed") return ["No", `the probe ranks unseen rows backwards, with AUC ${fixed(auc)}.`];
  if (!(ci_low > 0.5)) return ["Too early to say", `on so few rows, its AUC of ${fixed(auc)} may be chance.`];
  if (!best)
    return [
      "Perhaps",
      `the probe beats chance, with AUC ${fixed(auc)}, but this data has no baseline to compare it with.`,
    ];
  if (result.verdict === "beyond_baselines") {
    // The gain is of the rows that every baseline scored, and the AUCs are of all rows.
    const lift = Object.keys(result.unscored ?? {}).length
      ? `adds ${fixed(gain.value)} to their AUC on the rows that they all scored`
      : `lifts their AUC from ${fixed(together)} to ${fixed(together + gain.value)}`;
    return ["Yes", `the probe knows something that the baselines do not, and ${lift}.`];
  }
  const free = baselines.filter(({ cost }) => cost === 0);
  if (best.cost > 0 && free.every(({ lead }) => lead?.ci_low > 0)) {
    const adds =
      result.verdict === "inconclusive" ? "is not shown to add to the baselines" : "adds little to the baselines";
    const rival = `${detectorName(best.key)} reaches ${fixed(best.auc)}, for ${price(best.cost)} extra tokens a row`;
    const beats = free.length ? "beats every free baseline" : "needs no extra tokens";
    return ["To save cost", `the probe ${beats}, with AUC ${fixed(auc)}, but ${adds}: ${rival}.`];
  }
  return result.verdict === "explained_by_baselines"
    ? [
        "No",
        `the baselines reach AUC ${fixed(together)} without the probe, and ${detectorName(best.key)} alone ${fixed(best.auc)}.`,
      ]
    : [
        "Too early to say",
        `the probe beats chance, but the baselines reach AUC ${fixed(together)} without it, and what it adds${range} may be nothing.`,
      ];
}

/** What the verdict does not cover. @type {(result: Row) => Content[]} */
function limitsOf({
  not_run = [],
  commands = [],
  missing_baselines,
  n_unlabelled,
  unlabelled = {},
  unscored = {},
  model_labelled = [],
  other_writers = [],
}) {
  const reasons = Object.entries(unlabelled).flatMap(([why, n]) =>
    why === "unknown" ? [] : `${count(n)} ${why.replaceAll("_", " ")}`,
  );
  const absent = [...missing_baselines, ...not_run].map(detectorName);
  const gaps = Object.entries(unscored).map(([key, share]) => `${(100 * share).toFixed(1)}% for ${detectorName(key)}`);
  return [
    when(absent.length, `The probe was not compared with ${listed(absent)}. `),
    commands.map((/** @type {string} */ command) => html`To add baselines, run <code>${command}</code>. `),
    when(
      n_unlabelled,
      `The audit leaves out ${counted(n_unlabelled, "unlabelled row")}${reasons.length ? ` (${reasons.join(", ")})` : ""}. `,
    ),
    when(gaps.length, `Comparisons leave out the rows that a baseline has no score for: ${listed(gaps)}. `),
    [...model_labelled, ...other_writers].map((phrase) => `Dataset ${phrase}. `),
  ];
}

/** An AUC and its interval on a line from `least` to 1, with a tick at chance. @type {(row: Row, least: number) => Content} */
export function aucBar({ auc, ci_low, ci_high }, least) {
  const places = Object.entries({ at: auc, low: ci_low ?? auc, high: ci_high ?? auc, chance: 0.5 });
  const style = places.map(([name, value]) => `--${name}: ${(100 * (value - least)) / (1 - least)}%`).join("; ");
  return html`<span class="bar" style=${style}><i></i><b></b></span>`;
}

/** Where such lines start, so that every row's interval fits. @param {Row[]} rows */
export const barStart = (rows) => Math.min(0.45, ...rows.map((row) => row.ci_low ?? row.auc ?? 1));

/** @param {Row} result */
function comparison(result) {
  const baselines = baselinesOf(result);
  const combined = baselines.length ? [COMBINED, WITH_PROBE].filter((key) => result.others[key]) : [];
  /** @type {Row[]} */
  const rows = [
    { key: "probe", ...result.detectors.probe, cost: 0 },
    ...baselines,
    ...combined.map((key) => ({ key, ...result.others[key], isSum: true })),
  ];
  /** @param {Row} row */
  function standing({ key, lead }) {
    if (key === WITH_PROBE)
      return html`it adds ${signed(result.gain.value)} <small>${interval(result.gain.ci_low, result.gain.ci_high)}</small>`;
    if (!lead) return "";
    const word =
      lead.ci_low > 0 ? "the probe is better" : lead.ci_high < 0 ? "the probe is worse" : "no clear difference";
    return html`<span title="The probe's AUC less this one's: ${signed(lead.value)}, ${interval(lead.ci_low, lead.ci_high)}">${word}</span>`;
  }
  const line = (/** @type {Row} */ row) =>
    html`<tr class=${row.key === "probe" || row.key === WITH_PROBE ? "probe" : ""} data-key=${row.key}>
      <th scope="row">${detectorName(row.key).replace(/^./, (first) => (row.key in DETECTORS ? first.toUpperCase() : first))}
        <small>${DETECTORS[row.key]?.[1] ?? "a column of this dataset"}</small></th>
      <td class="number"><strong>${fixed(row.auc)}</strong> <small>${interval(row.ci_low, row.ci_high)}</small></td>
      <td class="drawn">${aucBar(row, barStart(rows))}</td>
      <td>${standing(row)}</td><td class="number">${when(!row.isSum, price(row.cost))}</td></tr>`;
  return html`<table class="compared"><thead><tr><th>Detector</th><th class="number">AUC <small>95% interval</small></th>
    <th class="drawn"><small>0.5, dashed, is chance and 1 is perfect</small></th><th>Against the probe</th><th class="number">Extra tokens</th></tr></thead>
    <tbody>${rows.map(line)}</tbody></table>`;
}

/** @param {Row[]} points */
function cascade(points) {
  const point = points.find(({ share }) => share === CASCADE_SHARE);
  if (!point) return "";
  const percent = (/** @type {number} */ share) => `${Math.round(100 * share)}%`;
  const columns = [
    numberColumn("Rows handed on", "share", percent),
    numberColumn("AUC", "auc", fixed),
    { title: "95% interval", show: (/** @type {Row} */ row) => interval(row.ci_low, row.ci_high), isNumber: true },
    numberColumn("Extra tokens a row", "cost", (cost) => cost.toFixed(1)),
  ];
  const cost = point.cost == null ? "" : `, for ${point.cost.toFixed(1)} extra tokens a row`;
  const helps = points.some(({ auc }) => auc > points[0].auc);
  return html`<p class="cascade"><strong>${helps ? "Cascade." : "A cascade does not help."}</strong> Handing the ${percent(point.share)} of rows that the probe is least sure of
    to ${detectorName(point.baseline)} gives AUC ${fixed(point.auc)}${cost}, against ${fixed(points[0].auc)} for the probe alone.</p>
    ${folded("The cascade at other shares", points, columns)}`;
}

/** @type {(result: Row) => Row[]} */
function detectorRows({ detectors, others, within_kinds, kinds_held_out, cost }) {
  const all = { ...detectors, ...others, "probe, within kinds": within_kinds, "probe, kinds held out": kinds_held_out };
  return Object.entries(all).flatMap(([detector, row]) =>
    row?.auc == null ? [] : { detector, ...row, cost: cost?.[detector] },
  );
}

/** As a file has them: each row with the verdict and the gain. @type {(result: Row) => Row[]} */
export function auditRows(result) {
  const { value: gain, ci_low: gain_ci_low, ci_high: gain_ci_high } = result.gain;
  return detectorRows(result).map((row) => ({ ...row, verdict: result.verdict, gain, gain_ci_low, gain_ci_high }));
}

/** @type {(answer: Answer, dataset?: Dataset) => Content} */
export function verdict({ result }, dataset) {
  const [answer, why] = answerOf(result);
  const tables = {
    "Every detector": detectorRows(result),
    [`By ${result.query.by}`]: result.kinds,
    "Learning curve": result.learning_curve,
    Calibration: result.calibration,
    "Worst examples": result.worst,
  };
  const layers = [...new Set(/** @type {Row[]} */ (result.choices).map(({ layer }) => layer))].sort((a, b) => a - b);
  const rate = `That is so for ${count(result.n_positive)} of ${counted(result.n_rows, result.level)}.`;
  return html`<div class="verdict" data-answer=${answer}><p class="answer"><strong>${answer}:</strong> ${why}</p>
      <p>${highScoreMeans(result.label_means, dataset)} ${when(result.query.target !== "label", rate)} ${limitsOf(result)}</p></div>
    ${comparison(result)}${cascade(result.cascade ?? [])}${warnings(result.warnings)}
    <details><summary>How this was measured</summary><div class="stack">
      <p>${result.summary}</p>
      <p>The AUC is the chance that a row of label 1 scores above one of label 0. Each of the ${count(result.n_rows)}
        ${result.level}s is scored by detectors that were not fitted on its group. The folds read
        layer${layers.length > 1 ? "s" : ""} ${listed(layers.map(String))}. The intervals cover the sampling of both the test
        and the training rows, except with kinds held out. Extra tokens are those that a model must read or write for one row.</p>
      ${Object.entries(tables).map(([title, rows]) => folded(title, rows))}</div></details>`;
}
