// Whether a probe knows anything that cheaper detectors do not.

import { count, fixed, interval, tiles, warnings } from "../parts/basics.js";
import { figure } from "../parts/figure.js";
import { folded } from "../parts/table.js";
import { given } from "../state/route.js";
import { html } from "../vendor/lit-html.js";
import { questionForm } from "./form.js";
import { defaults, layout, queryOf, resultCard } from "./question.js";

/** @type {(result: Row) => Row[]} */
export function detectorRows({ detectors, others, within_kinds, kinds_held_out }) {
  const all = { ...detectors, ...others, "probe, within kinds": within_kinds, "probe, kinds held out": kinds_held_out };
  return Object.entries(all).flatMap(([detector, own]) => (own?.auc == null ? [] : { detector, ...own }));
}

/** @param {Answer} answer */
export function verdict({ result, spec }) {
  const { detectors, gain } = result;
  // A result in the history may have no summary.
  const [opening, ...rest] = (result.summary ?? `Verdict: ${result.verdict.replaceAll("_", " ")}.`).split(/(?<=\.) /);
  /** @type {(name: string, own: Row | undefined) => Content[] | false} */
  const tile = (name, own) => own?.auc != null && [name, fixed(own.auc), interval(own.ci_low, own.ci_high)];
  const tables = {
    "Every detector": detectorRows(result),
    Cascade: result.cascade ?? [],
    "By kind": result.kinds,
    "Learning curve": result.learning_curve,
    Calibration: result.calibration,
    "Worst examples": result.worst,
  };
  return html`<div class="verdict ${result.verdict}"><strong>${opening}</strong>
      <p>${rest.join(" ")}</p></div>
    ${tiles([
      tile("Probe's AUC", detectors.probe),
      tile("Text alone", detectors.text),
      tile("Model's confidence", detectors.confidence),
      ["Gain over baselines", `${gain.value > 0 ? "+" : ""}${fixed(gain.value)}`, interval(gain.ci_low, gain.ci_high)],
      [result.level === "chain" ? "Chains" : "Rows", count(result.n_rows), `${count(result.n_positive)} of label 1`],
    ])}
    ${figure(spec)}
    <p class="hint">Every score is out of fold, and each fold chooses its own layer. The gain is what the probe's score adds
      to the AUC of the baselines combined. 95% intervals cover the sampling of both the test and the training rows,
      except with kinds held out.</p>
    ${warnings(result.warnings)}
    ${Object.entries(tables).map(([title, rows]) => folded(title, rows))}`;
}

/** @type {View} */
export const audit = {
  title: "Audit",
  family: "question",
  defaults: (options) => defaults(options),
  draw(options) {
    const query = given({ ...queryOf("audit", options), train: /** @type {Json} */ (options.train?.[0]) });
    const hint = "The probe is set beside the text, its length and the model's confidence.";
    const form = questionForm(options, { operation: "audit", query, roles: { train: "Audit" }, isSingle: true, hint });
    return layout(options, form, () =>
      resultCard({
        ...{ title: `Audit of ${query.train}`, operation: "audit", query },
        ...{ doing: "Fitting the probe and the baselines…", rows: detectorRows, show: verdict },
      }),
    );
  },
};
