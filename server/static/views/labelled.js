// How a dataset's rows got their labels, with an example of each label.

import { count, counted, outcome, when } from "../parts/basics.js";
import { isGraded, labelNames } from "../parts/labels.js";
import { chainText, fieldsOf, readMarks } from "../parts/text.js";
import { request } from "../state/api.js";
import { load } from "../state/resources.js";
import { link } from "../state/route.js";
import { isGenerated, slicesOf } from "../state/slices.js";
import { modelName, withModelNames } from "../state/store.js";
import { html } from "../vendor/lit-html.js";

/** @type {Record<string, string>} */
const GRADED_BY = {
  choice: "checking which choice it names",
  math: "checking whether its final answer equals the reference",
  text: "matching its words with a reference answer",
};

/** @typedef {{label: string, total: number, row: Example}} Share */

/** From `/show`. @type {(facts: Row, dataset: Dataset) => string} */
function provenance({ grader, labels, relabelled, origin, notes, n_chains }, dataset) {
  const taken = /** @type {string[]} */ (notes).findLast((note) => /^Took .*labels from/.test(note));
  const answered = isGenerated(dataset) ? `The dataset has ${counted(n_chains, "answer")} to questions. ` : "";
  if (labels) return `${answered}It is ${labels}.`;
  if (relabelled) return `${answered}Its labels were replaced afterwards, from a table.`;
  if (dataset.target)
    return `Its target is ${dataset.target.replaceAll(",", ", ")}, which holds ${dataset.task === "number" ? "numbers" : "classes"}.`;
  if (!dataset.n_positive && !dataset.n_negative) return `${answered}No row has a label.`;
  if (grader && grader !== "none") {
    return `${answered}Each was graded ${grader in GRADED_BY ? `by ${GRADED_BY[grader]}` : `by “${grader}”`}.`;
  }
  return (
    answered +
    (taken ??
      (origin?.files?.length === 0 && !notes.length
        ? "It is a built-in dataset, whose errors were planted by a program."
        : "The labels came with the data."))
  );
}

/** @type {(dataset: Dataset, slice: Slice, where: string | undefined, signal: AbortSignal) => Promise<[Row, Share[]]>} */
async function read({ dataset, model }, { name, n_examples, n_positive, n_negative }, where, signal) {
  const unlabelled = where ? `label IS NULL AND (${where}\n)` : "label IS NULL";
  const shares = [
    { label: "1", most: n_positive, filter: { label: 1 } },
    { label: "0", most: n_negative, filter: { label: 0 } },
    {
      label: "none",
      most: n_examples - n_positive - n_negative,
      filter: n_positive + n_negative ? { where: unlabelled } : {},
    },
  ].map(async ({ label, most, filter }) => {
    const query = { model, slice: name, text: true, limit: 1, where, ...filter };
    const { total, rows } = most ? await request("examples", { query, signal }) : { total: 0, rows: [] };
    return { label, total, row: rows[0] };
  });
  return Promise.all([request("show", { query: { name: dataset, model }, signal }), Promise.all(shares)]);
}

/** @param {Example} row */
function example(row) {
  const { answer_text, response_text, reference, grade_note } = fieldsOf(row);
  if (response_text == null) return chainText(row.prompt, readMarks(row));
  // The text of a generated chain ends with its response.
  const [whole, response] = [row.text?.trimEnd() ?? "", `${response_text}`.trim()];
  const question = whole.endsWith(response) ? whole.slice(0, whole.length - response.length) : whole;
  const lines = { Question: question, Answer: answer_text ?? response_text, Reference: reference };
  const text = (/** @type {Json} */ value) => (typeof value === "object" ? JSON.stringify(value) : `${value}`);
  return html`<dl>${Object.entries(lines).map(([name, value]) => when(value != null, html`<dt>${name}</dt> <dd>${text(value)}</dd>`))}
    ${when(grade_note && row.label == null, html`<dt>Why</dt> <dd>${`${grade_note}`.replaceAll("_", " ")}</dd>`)}</dl>`;
}

/** An empty response has no row at its end, and every response has one at its start. @type {(dataset: Dataset, slice: Slice) => Slice} */
function withEmptyResponses(dataset, slice) {
  const starts = slice.label === "response" && slicesOf(dataset).find(({ label }) => label === "response_start");
  return starts && starts.n_examples > slice.n_examples ? starts : slice;
}

/** Of the rows and the target that the audit's query names. @type {(dataset: Dataset, audited: Slice, query: Options) => Content} */
export function labelsCard(dataset, audited, { train_where: where, target = "label" }) {
  const section = (/** @type {Content} */ body) =>
    html`<section class="card labelled" aria-label="Labels">${body}</section>`;
  if (target !== "label") {
    return section(
      html`<p><strong>Target.</strong> The probe predicts <code>${target}</code>, in place of the dataset's labels.</p>`,
    );
  }
  const slice = where ? audited : withEmptyResponses(dataset, audited);
  const [names, model] = [labelNames(dataset), modelName(dataset.model)];
  /** @param {Share} share */
  function column({ label, total, row }) {
    const part = slice.kind === "dataset" ? "all" : slice.label;
    const all = link("examples", { model, dataset: dataset.dataset, slice: part, label, where });
    return html`<div><p><span class="badge label-${label}">${count(total)} ${names[label]}</span>
      ${when(total, html`<a href=${all}>See ${total > 1 ? "all" : "it"}</a>`)}</p>
      ${row ? example(row) : html`<span class="muted">None.</span>`}</div>`;
  }
  /** @param {[Row, Share[]]} answer */
  function show([facts, shares]) {
    const skipped = facts.skipped.length && `${counted(facts.skipped.length, "row")} of its file could not be read.`;
    const shown = shares.filter(({ total }) => total || (dataset.n_positive + dataset.n_negative && !dataset.target));
    const scope = where
      ? html`Only rows where <code>${where}</code> are counted.`
      : when(slice.n_examples > facts.n_chains, "Each text has several rows here, and rows are counted.");
    return html`<p><strong>${isGraded(dataset) ? "Grades" : "Labels"}.</strong> ${withModelNames(provenance(facts, dataset))} ${when(skipped, skipped)} ${scope}</p>
      <div class="shares">${shown.map(column)}</div>`;
  }
  const labels = load(["labels", dataset.model, slice.name, where], (signal) => read(dataset, slice, where, signal));
  return section(outcome(labels, "Reading the labels…", show));
}
