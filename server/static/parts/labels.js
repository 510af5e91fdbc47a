// What a dataset's labels mean, in words.

import { isGenerated } from "../state/slices.js";
import { html } from "../vendor/lit-html.js";
import { count } from "./basics.js";

/** @type {Record<string, string>} */
const SUBJECTS = { error: "an error", true: "a true statement", unknown: "label 1", "not unknown": "label 0" };
/** @type {Record<string, string>} */
const GRADED = { error: "a wrong answer", true: "a right answer" };
/** By what the stored label 1 means. @type {Record<string, Record<string, string>>} */
const FLIPPED = { error: { true: "no error" }, true: { error: "a false statement" } };

/** Whether its labels say which of the model's own answers are wrong. @param {Dataset | undefined} dataset */
export const isGraded = (dataset) => Boolean(dataset && isGenerated(dataset) && dataset.label_means === "error");

/** The name of label 0, of label 1, and of `none`. @type {(dataset: Dataset | undefined) => Record<string, string>} */
export function labelNames(dataset) {
  const means = dataset?.label_means ?? "unknown";
  if (isGraded(dataset)) return { 0: "right", 1: "wrong", none: "ungraded" };
  const [zero, one] = { true: ["false", "true"], error: ["no error", "error"], unknown: ["label 0", "label 1"] }[
    means
  ] ?? [`not ${means}`, means];
  return { 0: zero, 1: one, none: "unlabelled" };
}

/** What label 1 stands for, as a phrase. A flip swaps `error` and `true`. @type {(labelMeans: string, dataset?: Dataset) => string} */
export function subjectOf(labelMeans, dataset) {
  const inDataset = isGraded(dataset) ? GRADED : FLIPPED[dataset?.label_means ?? ""];
  return inDataset?.[labelMeans] ?? SUBJECTS[labelMeans] ?? `“${labelMeans}”`;
}

/** @type {(labelMeans: string, dataset?: Dataset) => string} */
export const highScoreMeans = (labelMeans, dataset) =>
  `A high score means ${subjectOf(labelMeans, dataset)}${labelMeans.endsWith("unknown") ? ", whose meaning the dataset does not state" : ""}.`;

/** @param {Counts} counts */
export function balance({ n_examples, n_positive, n_negative }) {
  const unlabelled = n_examples - n_positive - n_negative;
  const title = `${count(n_positive)} of label 1, ${count(n_negative)} of label 0, ${count(unlabelled)} unlabelled`;
  const parts = Object.entries({ positive: n_positive, negative: n_negative, unlabelled }).map(
    ([kind, size]) => html`<span class=${kind} style="flex-grow: ${size / n_examples}"></span>`,
  );
  return html`<span class="balance" role="img" title=${title} aria-label=${title}>${parts}</span>`;
}
