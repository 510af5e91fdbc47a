// An audit's result across datasets: where the probe holds.

import { fixed, interval, warnings, when } from "../parts/basics.js";
import { folded } from "../parts/table.js";
import { html } from "../vendor/lit-html.js";
import { aucBar, barStart, detectorName } from "./audit.js";

/** @type {Record<string, string>} */
const STATUSES = {
  holds: "about as good as a probe fitted there",
  degrades: "above chance, but below a probe fitted there",
  fails: "no better than chance, though a probe fitted there is",
  reversed: "it ranks these rows backwards",
  absent: "no probe finds anything there",
  inconclusive: "the intervals are too wide to say",
};
const percent = (/** @type {number | null} */ share) => (share == null ? "" : `${(100 * share).toFixed(1)}%`);

/** @param {Answer} answer */
export function transfers({ result }) {
  const rows = /** @type {Row[]} */ (result.transfers);
  const line = (/** @type {Row} */ row) =>
    html`<tr class="probe" data-key=${row.test}><th scope="row">${row.test}</th>
      <td><span class="badge ${row.status}">${row.status}</span> <small class="remark">${STATUSES[row.status]}</small></td>
      <td class="number"><strong>${fixed(row.auc)}</strong> <small>${interval(row.ci_low, row.ci_high)}</small></td>
      <td class="drawn">${when(row.auc != null, aucBar(row, barStart(rows)))}</td>
      <td class="number">${fixed(row.ceiling)}</td>
      <td class="number wide" title=${row.baseline ? detectorName(row.baseline) : ""}>${fixed(row.baseline_auc)}</td>
      <td class="number wide">${percent(row.fpr)}</td></tr>`;
  return html`<p class="opening">${result.summary}</p>
    <table class="compared"><thead><tr><th>Tested on</th><th>Status</th><th class="number">AUC <small>95% interval</small></th>
      <th class="drawn"></th><th class="number">Fitted there</th><th class="number wide">Best baseline</th>
      <th class="number wide">False alarms</th></tr></thead><tbody>${rows.map(line)}</tbody></table>
    ${warnings(result.warnings)}
    <details><summary>How this was measured</summary><div class="stack">
      <p>“Fitted there” is the AUC of a probe that is cross-fitted on the test rows themselves. False alarms are the share of
        label 0 that is flagged, at a threshold set for ${percent(result.query.fpr)}.</p>
      ${folded("Every column", rows)}</div></details>`;
}
