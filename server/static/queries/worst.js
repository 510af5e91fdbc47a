// The examples that a probe gets most wrong, each in its chain, with marks on what gave its score.

import { brief, card, counted, outcome } from "../parts/basics.js";
import { csv, downloads } from "../parts/downloads.js";
import { chainText, readLegend, readMarks, whatWasRead } from "../parts/text.js";
import { finishedJob, request } from "../state/api.js";
import { load } from "../state/resources.js";
import { datasetsOf } from "../state/store.js";
import { html } from "../vendor/lit-html.js";
import { nameOfFile } from "./query.js";

const WORST = 6;

/** A scored example. For a whole chain, `parts` are the rows that its score came from. @typedef {Omit<Example, "label"> & {label: Json, score: Json, predicted?: string, parts?: Scored[]}} Scored */

/** Such as "0-255,300". @param {number[]} rows */
const places = (rows) =>
  rows
    .map((row, i) => (rows[i - 1] !== row - 1 ? `,${row}` : rows[i + 1] === row + 1 ? "" : `-${row}`))
    .join("")
    .slice(1);

/** The scores with their rows of `examples`. @type {(scores: Row[], model: string, text: boolean, signal: AbortSignal) => Promise<Scored[]>} */
async function withRows(scores, model, text, signal) {
  const found = new Map();
  for (const [dataset, own] of Map.groupBy(scores, (score) => score.dataset)) {
    const rows = places(own.map((score) => score.row));
    for (let offset = 0; offset != null; ) {
      const page = await request("examples", { query: { dataset, model, rows, text, offset, limit: 10_000 }, signal });
      for (const [i, row] of page.rows.entries()) found.set(own[offset + i], { ...row, ...own[offset + i] });
      offset = page.next_offset;
    }
  }
  return scores.map((score) => found.get(score));
}

/** A pooled score names its chain's last row, so the rows' own scores are asked for. @type {(chains: Scored[], query: Options, signal: AbortSignal) => Promise<Scored[]>} */
async function withParts(chains, query, signal) {
  const { result } = await finishedJob(
    "evaluate",
    { ...query, aggregate: "none", interval: "test", bootstrap: 0, scores: true },
    signal,
  );
  /** @type {(a: Row, b: Row) => boolean} */
  const shareChain = (a, b) => a.dataset === b.dataset && a.chain_id === b.chain_id;
  const wanted = result.scores.filter((/** @type {Row} */ row) => chains.some((chain) => shareChain(row, chain)));
  const rows = await withRows(wanted, query.model, false, signal);
  return chains.map((chain) => {
    const parts = rows.filter((row) => shareChain(row, chain));
    if (query.aggregate === "mean") return { ...chain, parts };
    const highest = parts.reduce((best, row) => (row.score > best.score ? row : best));
    return { ...chain, ...highest, label: chain.label, score: chain.score };
  });
}

/** For classes or numbers: how far off a row is. Each numeric column counts in its own standard deviations. @type {(result: Row) => (row: Row) => number} */
function errorIn({ task, names, scores }) {
  if (task === "classes") return (row) => -row.score[names.indexOf(row.label)];
  const at = (/** @type {Json} */ value, /** @type {number} */ i) => [value].flat()[i];
  /** @type {number[]} */
  const spreads = names.map((/** @type {string} */ _, /** @type {number} */ i) => {
    const values = /** @type {Row[]} */ (scores).map((row) => at(row.label, i));
    const mean = values.reduce((sum, value) => sum + value) / values.length;
    return Math.sqrt(values.reduce((sum, value) => sum + (value - mean) ** 2, 0)) || 1;
  });
  return (row) => Math.hypot(...spreads.map((spread, i) => (at(row.score, i) - at(row.label, i)) / spread));
}

/** @type {(query: Options, result: Row, signal: AbortSignal) => Promise<Scored[]>} */
async function worst(query, result, signal) {
  const scores = /** @type {Row[]} */ (result.scores);
  if (result.task !== "binary") {
    const [error, wrong] = [errorIn(result), scores.filter((row) => row.predicted !== row.label)];
    return withRows(wrong.sort((a, b) => error(b) - error(a)).slice(0, 2 * WORST), query.model, true, signal);
  }
  const rising = scores.toSorted((a, b) => a.score - b.score);
  const [positives, negatives] = [1, 0].map((label) => rising.filter((row) => row.label === label));
  const chosen = [...positives.slice(0, WORST), ...negatives.reverse().slice(0, WORST)];
  const rows = await withRows(chosen, query.model, true, signal);
  return ["max", "mean"].includes(query.aggregate) ? withParts(rows, query, signal) : rows;
}

/** Where the score came from, in words and in marks. @type {(row: Scored, result: Row) => [Json[], Mark[]]} */
function origin(row, { task, level, query: { aggregate, pool } }) {
  const marks = (/** @type {Scored} */ own) =>
    readMarks(own, "", task === "binary" ? `score ${own.score.toFixed(2)}` : "");
  if (row.parts)
    return [[`chain ${row.chain_id}`, `mean of ${counted(row.parts.length, "score")}`], row.parts.flatMap(marks)];
  const isHighest = aggregate === "max" && task === "binary";
  if (level === "chain" && !isHighest && ![aggregate, pool].includes("last")) {
    return [[`chain ${row.chain_id}`, "scored as a whole"], []];
  }
  return [[`row ${row.row}`, isHighest && "the chain's highest", whatWasRead(row)], marks(row)];
}

/** @type {(rows: Scored[], result: Row) => Content} */
function listing(rows, result) {
  /** @param {Scored} row */
  function example(row) {
    const [place, marks] = origin(row, result);
    const outcome =
      result.task === "binary"
        ? `score ${row.score.toFixed(2)}`
        : `${brief(row.label)}, predicted as ${brief(row.predicted ?? row.score)}`;
    return html`<li class=${/.{45}/.test(row.prompt ?? "") ? "long" : ""}>
      <p><strong>${outcome}</strong><span class="muted">${row.dataset} ${place.filter(Boolean).join(" · ")}</span></p>
      ${chainText(row.prompt, marks)}</li>`;
  }
  return html`<ol class="examples">${rows.map(example)}</ol>`;
}

/** @type {(rows: Scored[], query: Options, result: Row) => Content} */
function sides(rows, query, result) {
  if (result.task !== "binary") {
    const title =
      result.task === "classes"
        ? "Mistakes that give the true class the least probability"
        : `Largest errors in ${result.names.join(", ")}`;
    return html`<div class="errors"><h3>${rows.length ? title : "Every example is predicted right"}</h3>${listing(rows, result)}</div>`;
  }
  const tested = datasetsOf(query.model).filter((item) => rows.some((row) => row.dataset === item.dataset));
  const meanings = [...new Set(tested.map((item) => item.label_means))];
  const isPlain = !query.flip && !query.target && meanings.length === 1 && meanings[0] !== "unknown";
  /** @type {(label: number, title: string) => Content} */
  const side = (label, title) =>
    html`<div><h3>${title}</h3>${listing(
      rows.filter((row) => row.label === label),
      result,
    )}</div>`;
  return html`<div class="sides">
    ${side(1, `Label 1${isPlain ? ` (${meanings[0]})` : ""}, scored lowest`)}${side(0, "Label 0, scored highest")}</div>`;
}

/** `result` is the answer to `query`, with its scores, once that has come. @type {(place: string, query: Options, result: Row | undefined) => Content} */
export function worstCard(place, query, result) {
  if (!result) return "";
  const found = load(["worst", query], (signal) => worst(query, result, signal));
  const table = (/** @type {Scored[]} */ rows) =>
    csv(rows.map(({ parts: _, ...row }) => ({ ...row, model: query.model })));
  return card(
    `Worst examples of ${place}`,
    downloads(nameOfFile("worst", query, found.version), found.value, table),
    outcome(found, "Reading their text…", (rows) => [readLegend, sides(rows, query, result)]),
  );
}
